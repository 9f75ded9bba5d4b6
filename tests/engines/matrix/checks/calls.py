"""Tool calls that the proxy parses itself, because the engine has no tool parser. They are checked on every API."""

import json
import re

from tests.engines.matrix.exchange import ANSWER, AS_IN_THE_IDS, Such
from tests.engines.puppet.calls import WEATHER_CALL
from tests.support.apis import APIS
from tests.support.harness import CITY, TOOLS, WEATHER, assistant, user

from .registry import check
from .tools import ASKED, BLANK, NAMED, NAMED_FINISH, STRICT_TOOLS, loop

THOUGHT = "I use a tool."  # it is short, since each check runs six times
ROME, TIME = ("get_weather", {"city": "Rome"}), ("get_time", {"city": "Paris"})
WORDS = "one two three four five six seven eight nine ten "
STRING, NUMBER_OR_NULL = {"type": "string"}, {"anyOf": [{"type": "integer"}, {"type": "null"}]}
# By its key, each value and its schema.
HARD_ARGUMENTS = {
    "a": ("null", STRING),
    "b": ("007", STRING),
    "c": (9007199254740993, {"type": "integer"}),
    "d": (5, NUMBER_OR_NULL),
    "e": (None, NUMBER_OR_NULL),
    "f": ("12", {"anyOf": [STRING, {"type": "null"}]}),
    "g": (True, {"type": "boolean"}),
    "h": ({"x": [1, "2", False, None], "y": {"z": -1.5}}, {"type": "object"}),
    "i": ('\n\t "五" \\n 🦜\n\n', STRING),
    "j": ("", STRING),
}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


BOTH_TOOLS = [*TOOLS, tool("get_time", CITY)]


def call_check(condition=lambda family: True, **options):
    """Makes a decorator that adds a check for the families that meet a condition, on an engine with no tool parser."""

    def applies(set_up, family):
        return set_up.proxy_parses_calls and condition(family)

    return check(applies, needs_thinking=False, apis=APIS, **options)


def makes_parallel_calls(family):
    return family.call_form.between is not None


def calling(*calls, **script):
    return {"thought": THOUGHT, "call": True, "calls": calls, **script}


def expect_calls(exchange, *calls, thinking=THOUGHT, content=BLANK, finish="tool_calls", **others):
    """Demands these calls. They are compared as JSON, since Python takes 1, 1.0 and True to be equal."""
    wanted = json.dumps(calls, sort_keys=True)
    exact = Such(repr(list(calls)), lambda made: json.dumps(made, sort_keys=True) == wanted)
    distinct = Such("ids that all differ", lambda ids: len(set(ids)) == len(ids))
    exchange.expect(thinking, content, exact, finish, **{"call_ids": distinct, **others})


def squeezed(text):
    return "".join(text.split())


def as_text(family, written):
    """The content that shows what the model wrote. An engine leaves out special tokens, so those may be missing."""
    special = [*family.special, "[TOOL_CALLS]", "[ARGS]"]
    without = re.sub("|".join(map(re.escape, special)), "", written)
    return Such(repr(written), lambda text: text.strip() in (written.strip(), without.strip()))


@call_check()
async def call_with_exact_arguments(ask):
    call = "note", {key: value for key, (value, _) in HARD_ARGUMENTS.items()}
    schema = {"type": "object", "properties": {key: schema for key, (_, schema) in HARD_ARGUMENTS.items()}}
    expect_calls(await ask(calling(call), ASKED, tools=[tool("note", schema)], max_tokens=500), call)


@call_check()
async def call_whose_value_holds_its_closing_tag(ask):
    value = f"a {ask.family.call_form.closer} b"
    in_ordinary_tokens = "¦".join(re.findall("..?.?", value))
    exchange = await ask(calling(("get_weather", {"city": in_ordinary_tokens})), ASKED, tools=TOOLS)
    expect_calls(exchange, ("get_weather", {"city": value}))


@call_check(streams=[True])
async def call_streams_its_arguments(ask):
    call = "get_weather", {"city": WORDS * 4}
    several = Such("at least 6", lambda deltas: deltas >= 6)
    expect_calls(await ask(calling(call), ASKED, tools=TOOLS), call, argument_deltas=several)


@call_check(makes_parallel_calls)
async def calls_in_parallel(ask):
    expect_calls(await ask(calling(ROME, TIME), ASKED, tools=BOTH_TOOLS), ROME, TIME)


@call_check(lambda family: family.call_form.preamble)
async def call_with_text_around_it(ask):
    around = "Let me look.", "" if ask.family.call_leads else "Done."  # a call that is a message ends the turn
    both = Such(repr(around), lambda text: squeezed(text) == squeezed("".join(around)))
    expect_calls(await ask(calling(ROME, around_calls=around), ASKED, tools=TOOLS), ROME, content=both)


@call_check()
async def call_only_mentioned(ask):
    answer = f"Write {ask.family.tool_opener} to begin a call."
    (await ask({"thought": THOUGHT, "answer": answer}, tools=TOOLS)).expect(THOUGHT, as_text(ask.family, answer))


@call_check()
async def call_with_no_name_is_text(ask):
    call = "", {"city": "Rome"}
    exchange = await ask(calling(call), ASKED, tools=TOOLS)
    exchange.expect(THOUGHT, as_text(ask.family, ask.family.call_form.write([call])))


@call_check()
async def call_cut_by_the_limit(ask):
    exchange = await ask(calling(("get_weather", {"city": WORDS * 10})), ASKED, tools=TOOLS, max_tokens=80)

    def is_unfinished(calls):
        return [(name, isinstance(text, str) and WORDS in text) for name, text in calls] == [("get_weather", True)]

    unfinished = Such("one call, with the start of its arguments and no end", is_unfinished)
    exchange.expect(THOUGHT, BLANK, unfinished, "length", completion_tokens=80)


@call_check()
async def call_with_broken_arguments_in_the_history(ask):
    """The engine alone is asked with sound arguments, so it excuses only a template that refuses every call."""
    broken = '{"city": "Par'
    arguments = json.dumps({"INVALID_JSON": broken}) if ask.api == "messages" else broken  # as a whole reply has them
    messages, alone = loop(user(WEATHER), arguments=arguments), {"messages": loop(user(WEATHER))}
    (await ask({"thought": THOUGHT}, messages, tools=TOOLS, alone=alone)).expect(AS_IN_THE_IDS)


@call_check()
async def call_required_of_a_model_that_would_answer(ask):
    exchange = await ask(calling(reluctant=True), ASKED, tools=TOOLS, tool_choice="required")
    expect_calls(
        exchange, WEATHER_CALL, content=Such("nothing, or the answer", lambda text: text.strip() in ("", ANSWER))
    )


@call_check()
async def call_named_of_a_model_that_prefers_another(ask):
    exchange = await ask(calling(TIME), ASKED, tools=BOTH_TOOLS, tool_choice=NAMED)
    expect_calls(exchange, WEATHER_CALL, finish=NAMED_FINISH)


@call_check()
async def call_strict_of_a_model_that_prefers_another_key(ask):
    expect_calls(await ask(calling(("get_weather", {"town": "Rome"})), ASKED, tools=STRICT_TOOLS), WEATHER_CALL)


@call_check(makes_parallel_calls)
async def call_alone_of_a_model_that_prefers_two(ask):
    expect_calls(await ask(calling(ROME, TIME), ASKED, tools=BOTH_TOOLS, parallel_tool_calls=False), ROME)


@call_check()
async def calls_in_an_agents_loop(ask):
    """Each prompt must hold the earlier calls as the model wrote them. For Kimi, that includes their ids.

    The engine alone is asked with ids that are known to be good, so it cannot excuse a bad id of the proxy's.
    """
    form, messages, known_good, texts, ids = ask.family.call_form, ASKED, ASKED, [], []

    def are_good(new):
        in_form = ask.api != "chat" or all(re.fullmatch(form.id_pattern, each) for each in new)
        return in_form and len({*ids, *new}) == len(ids) + len(new)

    good_ids = Such(f"new ids, which on Chat are like {form.id_pattern}", are_good)
    history = Such(
        "one that holds each call and result", lambda prompt: all(squeezed(text) in squeezed(prompt) for text in texts)
    )
    for calls in ([WEATHER_CALL, ROME] if makes_parallel_calls(ask.family) else [ROME], [TIME]):
        script = calling(*calls, earlier_calls=len(ids))
        exchange = await ask(script, messages, tools=BOTH_TOOLS, alone={"messages": known_good})
        expect_calls(exchange, *calls, thinking=AS_IN_THE_IDS, call_ids=good_ids, prompt=history)
        reply, numbers = exchange.reply, range(len(ids), len(ids) + len(calls))
        results = [f"It is {number} degrees." for number in numbers]
        messages = exchange.body["messages"] + turn_with_results(reply, reply.call_ids, results)
        other_ids = [good_id(form, name, number) for (name, _), number in zip(calls, numbers, strict=True)]
        known_good = known_good + turn_with_results(reply, other_ids, results)
        texts += [form.write(calls, len(ids)), *results]
        ids += reply.call_ids
    exchange = await ask({"thought": THOUGHT}, messages, tools=BOTH_TOOLS, alone={"messages": known_good})
    exchange.expect(AS_IN_THE_IDS, prompt=history)


def good_id(form, name, number):
    return next(
        each for each in (f"call{number:05}", f"functions.{name}:{number}") if re.fullmatch(form.id_pattern, each)
    )


def turn_with_results(reply, ids, results):
    """Gives the messages that an agent adds after a reply with calls."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, reply.calls, strict=True)
    ]
    answers = zip(ids, results, strict=True)
    return [
        assistant(reply.content, tool_calls=calls),
        *({"role": "tool", "tool_call_id": call_id, "content": result} for call_id, result in answers),
    ]
