"""Old releases of both engines, which lack much of what the proxy uses.

The proxy must serve what it can, refuse the rest before the model thinks, and never do worse than the engine alone.
vLLM 0.12 drops the ids of the markers that its reasoning parser reads, and ignores prompt ids on chat.
SGLang 0.5.9 gives no ids, cannot tokenize a chat, and does not name its reasoning parser in /model_info.
"""

import json
import re
from dataclasses import dataclass

import pytest

from tests.engines import rig
from tests.support.apis.chat import add_choice
from tests.support.apis.result import Said
from tests.support.harness import CHAT, SCHEMA, TOOLS, chat_body, checked, proxy_before

THOUGHT, ANSWER, JSON_ANSWER = "Start at 2 and count: 3, 4, 5. A parrot says 五.", "The answer is 5.", '{"answer": 5}'
CALL = ("get_weather", {"city": "Paris"})
BUDGET, REPEAT = 12, 4  # the thought, written this many times, is far over the budget
SWITCHES = {"qwen3": "enable_thinking", "qwen3.5": "enable_thinking", "deepseek-v3.1": "thinking"}
THINKS_BY_DEFAULT = {"qwen3": True, "qwen3.5": True, "deepseek-v3.1": False}


@dataclass(frozen=True)
class Setup:
    engine: str
    family: str
    parser: bool

    def __str__(self):
        return f"{self.engine}-{self.family}{'+parser' if self.parser else ''}"

    def thinks(self, switch):
        return THINKS_BY_DEFAULT[self.family] if switch is None else switch

    def fields(self, switch):
        """Gives the request fields that set the template's own switch, as a client of the engine would."""
        return {} if switch is None else {"chat_template_kwargs": {SWITCHES[self.family]: switch}}

    def may_stay_unsplit(self, switch):
        """Says whether the engine withholds what a split needs. A reply must then be as good as the engine's own."""
        if self.engine == "vllm":
            # This parser knows no thinking that the prompt has opened, and yet it removes the closer from a stream.
            return self.parser and self.family == "qwen3.5" and self.thinks(switch)
        # The prompt opens the thinking at the request's wish, and the engine neither shows the prompt nor parses.
        return not self.parser and self.family == "deepseek-v3.1" and self.thinks(switch)


SETUPS = [Setup(name, family, parser) for name in rig.ENGINES for family in SWITCHES for parser in (False, True)]
streamed_and_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
with_tools_and_without = pytest.mark.parametrize("tools", [False, True], ids=["no-tools", "tools"])


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def old(setup):
    with rig.serve_puppet(setup.engine, setup.family, old=True, reasoning_parser=setup.parser) as running:
        yield running


@pytest.fixture
async def client(old):
    async with proxy_before(old) as client:
        yield client


async def ask_engine(client, question, **fields):
    """Gives the chunks of a stream that comes straight from the engine."""
    body = chat_body(question, stream=True, stream_options={"include_usage": True}, **fields)
    async with client.session.post(client.engine.url + CHAT, json=body) as response:
        text = await response.text()
    assert response.status == 200, text
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]


async def engine_alone(client, question, **fields):
    said = Said()
    for chunk in await ask_engine(client, question, **fields):
        for choice in chunk["choices"]:
            add_choice(said, choice, choice["delta"])
    return said


def split_of(reply):
    """Gives the thinking and the answer. The engines' parsers leave newlines around them, which are no fault."""
    return reply.thinking.strip(), reply.content.strip()


def without_closer(text):
    """Whether vLLM keeps a closer in an unsplit reply depends on whether a busy moment joined it to other tokens."""
    return text.replace("</think>", "").strip()


def calls_of(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


async def assert_split(client, setup, switch, question, answer, *, stream, **fields):
    """Asks through the proxy. The split must be right, or the engine's own where that is all that can be had."""
    fields |= setup.fields(switch)
    reply = await client.chat(question, stream=stream, **fields)
    assert reply.error is None, reply.error
    right = (THOUGHT if setup.thinks(switch) else "", answer)
    if setup.may_stay_unsplit(switch) and split_of(reply) != right:
        alone = await engine_alone(client, question, **fields)
        assert (reply.thinking, without_closer(reply.content)) == (alone.thinking, without_closer(alone.content))
    else:
        assert split_of(reply) == right
    return reply


def assert_refused_up_front(reply, engine, tag):
    assert (reply.status, reply.error["code"]) == (400, "unsupported_control"), reply.error
    assert engine.transcripts(tag) == [], "the request must not have reached the model"


def assert_budget_held(reply, tools):
    thinking, content = split_of(reply)
    assert thinking and THOUGHT.startswith(thinking) and 0 < reply.reasoning_tokens <= BUDGET
    assert (content, calls_of(reply)) == (("", [CALL]) if tools else (ANSWER, []))


def long_thought(engine, setup, tools):
    """Gives a script's tag and the request fields for a turn that thinks past the budget."""
    tag = engine.script(thought=THOUGHT, repeat=REPEAT, answer=ANSWER, call=tools)
    return tag, setup.fields(True) | ({"tools": TOOLS} if tools else {})


async def test_the_release_lacks_what_these_tests_are_about(client, old, setup):
    tag = old.script(thought=THOUGHT, answer=ANSWER)

    async def ids_and_tokens():
        chunks = await ask_engine(client, tag, return_token_ids=True, **setup.fields(True))
        assert not any(chunk.get("sglext") for chunk in chunks)
        ids = [token for chunk in chunks for choice in chunk["choices"] for token in choice.get("token_ids") or []]
        return len(ids), chunks[-1]["usage"]["completion_tokens"]

    if setup.engine == "vllm":
        # A marker's id is lost only if it is alone in its chunk, and a busy engine joins chunks.
        counts = [await ids_and_tokens() for _ in range(5)]
        assert any(ids < tokens for ids, tokens in counts) == setup.parser
        return
    ids, tokens = await ids_and_tokens()
    assert ids == 0 < tokens
    async with client.session.post(old.url + "/tokenize", json=chat_body(tag)) as response:
        assert response.status == 400
    async with client.session.get(old.url + "/model_info") as response:
        assert "reasoning_parser" not in await response.json()


@streamed_and_not
@pytest.mark.parametrize("switch", [None, True, False], ids=["default", "on", "off"])
async def test_thinking_and_answer_are_split(client, old, setup, switch, stream):
    tag = old.script(thought=THOUGHT, answer=ANSWER)
    reply = await assert_split(client, setup, switch, tag, ANSWER, stream=stream)
    assert reply.finish == "stop"
    assert (reply.reasoning_tokens > 0) == bool(reply.thinking)


@streamed_and_not
async def test_several_tokens_in_a_chunk(client, old, setup, stream):
    if setup.engine != "vllm":
        pytest.skip("The puppet writes several tokens a step only on vLLM.")
    tag = old.script(thought=THOUGHT, answer=ANSWER)
    await assert_split(client, setup, True, f"{tag} stride:3", ANSWER, stream=stream)


@streamed_and_not
async def test_a_tool_call_follows_the_thinking(client, old, setup, stream):
    tag = old.script(thought=THOUGHT, call=True)
    reply = await assert_split(client, setup, True, tag, "", stream=stream, tools=TOOLS)
    assert (calls_of(reply), reply.finish) == ([CALL], "tool_calls")


@streamed_and_not
@pytest.mark.parametrize("switch", [True, False], ids=["on", "off"])
async def test_a_schema_gives_clean_json(client, old, setup, switch, stream):
    tag = old.script(thought=THOUGHT, answer=JSON_ANSWER)
    reply = await client.chat(tag, stream=stream, response_format=SCHEMA, **setup.fields(switch))
    if reply.error and setup.engine == "vllm" and setup.may_stay_unsplit(switch):  # alone, it gives no JSON either
        assert_refused_up_front(reply, old, tag)
        return
    assert reply.error is None, reply.error
    assert json.loads(reply.content) == json.loads(JSON_ANSWER)
    # Only SGLang without its parser binds the grammar from the first token, which leaves no room to think.
    thinks = switch and (setup.engine == "vllm" or setup.parser)
    assert reply.thinking.strip() == (THOUGHT if thinks else "")


@streamed_and_not
async def test_hidden_thinking_stays_hidden(client, old, setup, stream):
    tag = old.script(thought=THOUGHT, answer=ANSWER)
    reply = await client.chat(tag, stream=stream, include_reasoning=False, **setup.fields(True))
    if reply.error and setup.may_stay_unsplit(True):
        assert_refused_up_front(reply, old, tag)
    else:
        assert split_of(reply) == ("", ANSWER)
        assert "parrot" not in reply.raw


@streamed_and_not
@with_tools_and_without
async def test_a_budget_holds_or_is_refused_up_front(client, old, setup, tools, stream):
    tag, fields = long_thought(old, setup, tools)
    reply = await client.chat(tag, stream=stream, thinking_budget=BUDGET, **fields)
    must_hold = setup.engine == "vllm" and not setup.parser and not tools  # every id comes, and completions take them
    if reply.error and not must_hold:
        assert_refused_up_front(reply, old, tag)
    else:
        assert reply.error is None, reply.error
        assert_budget_held(reply, tools)


@with_tools_and_without
async def test_a_default_budget_holds_or_is_skipped(old, setup, tools, log):
    tag, fields = long_thought(old, setup, tools)
    async with proxy_before(old, models=[{"match": "*", "budget": BUDGET}]) as client:
        # The old vLLM's own tool parser loses the end of a streamed call if a busy moment joins its tokens.
        reply = await client.chat(tag, stream=not tools, **fields)
    assert reply.error is None, reply.error
    (line,) = [line for line in log if line["event"] == "request"]
    if "budget" not in (line.get("skipped") or ""):
        assert_budget_held(reply, tools)
        return
    assert THOUGHT * REPEAT in reply.thinking + reply.content
    assert calls_of(reply) == ([CALL] if tools else [])
    assert tools or reply.content.endswith(ANSWER)


async def test_check_names_what_is_missing_and_its_cure(client, old, setup):
    report = await checked(old)
    ((model,),) = [backend["models"] for backend in report["backends"]]
    assert (model["engine"], model["version"]) == (setup.engine, rig.engine_version(f"old_{setup.engine}"))
    findings = model["limits"] + model["problems"]
    assert all(finding["what"] and finding["fix"] for finding in findings)
    # What is missing here is cured by another release, or by a change of the engine's parser.
    curable = [each["what"] for each in findings if re.search(r"upgrade|release|later|parser", each["fix"], re.I)]

    def is_named(topic):
        return any(re.search(topic, what, re.I) for what in curable)

    async def budget_is_refused(tools):
        tag, fields = long_thought(old, setup, tools)
        return (await client.chat(tag, thinking_budget=BUDGET, **fields)).error is not None

    if await budget_is_refused(tools=False):
        assert is_named("budget"), findings
    elif await budget_is_refused(tools=True):
        assert is_named("tool"), findings
    if setup.engine == "sglang":
        assert is_named(r"\bids\b") and is_named("prompt|tokeniz"), findings
    elif setup.parser:
        assert is_named(r"\bids\b|parser"), findings
    unsplit = await client.chat(old.script(thought=THOUGHT, answer=ANSWER), **setup.fields(True))
    if split_of(unsplit) != (THOUGHT, ANSWER):
        assert not report["ok"], findings
