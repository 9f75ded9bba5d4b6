"""One request, sent through the proxy or straight to the engine, and its comparison with what is expected."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.engines.matrix.counting import count
from tests.engines.puppet.scripts import Script
from tests.support.apis import APIS
from tests.support.apis.chat import add_choice
from tests.support.apis.result import Result, Said
from tests.support.harness import CHAT, chat_body, read_reply, user

THOUGHT, ANSWER = Script.thought, Script.answer
QUESTION = "What is 2 + 3?"
MAX_TOKENS = 200  # so that a model which a grammar has trapped comes to an end
PROXY_FIELDS = ("enable_thinking", "thinking_budget", "answer_reserve")
AS_IN_THE_IDS = object()


@dataclass
class Such:
    """An expected value that is any which passes a test."""

    description: str
    test: Callable

    def __eq__(self, value):
        return bool(self.test(value))

    def __repr__(self):
        return f"<{self.description}>"


ANYTHING = Such("anything", lambda _: True)


class Mismatch(Exception):
    """A reply is not as expected. `differences` has the expected and the actual value of each aspect that differs."""

    def __init__(self, exchange, expected, differences):
        self.exchange, self.expected, self.differences = exchange, expected, differences


@dataclass
class Asker:
    """Sends a check's requests through the proxy in one API, either all streamed or all whole."""

    client: object
    set_up: object
    api: str
    stream: bool
    seconds_per_token: float

    @property
    def family(self):
        return self.client.engine.family

    async def __call__(self, script=None, messages=None, *, alone=None, **fields):
        """Asks for a `Script`, given as a dictionary. Thinking is on, unless a field is set to None to leave it out.

        `alone` has the fields that differ when the same is asked of the engine alone.
        """
        tag = self.client.engine.script(**script or {}, seconds_per_token=self.seconds_per_token)
        defaults = {"enable_thinking": self.family.reasons or None, "max_tokens": MAX_TOKENS}
        fields = {**defaults, "messages": messages or [user(QUESTION)], **fields}
        if self.stream:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        body = _tagged(chat_body(**fields), tag)
        exchange = Exchange(self, tag, body, _tagged(self._in_the_engines_terms(body) | (alone or {}), tag))
        api = APIS[self.api]
        async with self.client.post(api.PATH, api.write(body)) as response:
            text = await response.text()
        try:
            exchange.reply = read_reply(response.status, response.headers, text, self.api)
        except (AssertionError, ValueError) as error:
            raise Mismatch(exchange, {}, {"contract": (f"no breach ({error})", text[-1500:])}) from error
        exchange.legs = self.client.engine.transcripts(tag)
        return exchange

    def _in_the_engines_terms(self, body):
        switches = {True: self.family.switch_on, False: self.family.switch_off, None: {}}
        own = {name: value for name, value in body.items() if name not in PROXY_FIELDS}
        if self.set_up.engine == "vllm" and self.set_up.proxy_parses_calls and "tools" in own:
            own["tool_choice"] = "none"  # with any other, vLLM refuses every request that has tools
        return own | switches[body.get("enable_thinking")]


def _tagged(body, tag):
    """Leaves out the fields that are None, and puts the script's tag in the last message from a user or a tool."""
    body = {name: copy.deepcopy(value) for name, value in body.items() if value is not None}
    last = next(message for message in reversed(body["messages"]) if message["role"] in ("user", "tool"))
    if tag not in last["content"]:
        last["content"] += f" {tag}"
    return body


@dataclass
class Exchange:
    asker: Asker
    tag: str
    body: dict  # in the shape of Chat, whichever API it was sent in
    engine_body: dict  # the same request in the engine's own terms
    reply: Result = None
    legs: list = field(default_factory=list)  # the transcripts of the requests that reached the model

    def expect(self, thinking=THOUGHT, content=ANSWER, calls=(), finish="stop", *, must_be_served=False, **others):
        """Raises `Mismatch` unless the reply has these values, and the counts that the ids give.

        `others` may have a `prompt`, `call_ids`, the number of `argument_deltas`, a further demand on
        `reasoning_tokens`, or other `completion_tokens`.
        With `must_be_served`, the proxy is to accept the request even if the engine alone refuses it.
        """
        self.must_be_served = must_be_served
        thinking = thinking if self.asker.family.reasons else ""
        calls = calls if isinstance(calls, Such) else list(calls)
        expected = {"thinking": thinking, "content": content, "calls": calls, "finish": finish, **others}
        if differences := self.differences(expected) | self._miscounts(expected):
            raise Mismatch(self, expected, differences)

    def expect_prompt(self, prompt):
        """Raises `Mismatch` unless the model got such a prompt. The reply is not judged."""
        self.must_be_served = False
        if differences := self.differences({"prompt": prompt}):
            raise Mismatch(self, {"prompt": prompt}, differences)

    def differences(self, expected, tidy=lambda text: text):
        """Compares all but the counts. `tidy` is applied to the reply's texts first."""
        reply = self.reply
        if reply.error or not reply.choices:
            return {"status": (200, f"{reply.status} {json.dumps(reply.error, ensure_ascii=False)}")}
        if not self.legs:
            return {"prompt": (f"one that holds {self.tag}", "none reached the model")}
        actual = {
            "prompt": self.legs[0].prompt,
            "calls": [(name, _parsed(arguments)) for name, arguments in reply.calls],
            "call_ids": reply.call_ids,
            "argument_deltas": sum(map(_has_arguments, reply.events)),
            "thinking": tidy(reply.thinking),
            "content": tidy(reply.content),
            "finish": reply.finish,
        }
        if expected.get("thinking") is AS_IN_THE_IDS:
            expected = expected | {"thinking": self.counted().thinking}
        return _compared(expected, actual)

    @property
    def overruled(self):
        """Whether a grammar or a ban kept the model from its script. It may have forced the end of the turn."""
        ended_early = self.reply.choices and self.reply.finish != "length" and "stop" not in self.body
        return any(leg.overruled for leg in self.legs) or bool(ended_early and not self.legs[-1].wants_to_end)

    def counted(self):
        engine = self.asker.client.engine
        return count(engine.family, self.legs, unseen_token=engine.name == "sglang", has_tools="tools" in self.body)

    def _miscounts(self, expected):
        if self.reply.error or not self.legs:
            return {}
        counted, usage = self.counted(), self.reply.usage
        exact = {
            "counted_tokens": Such(" or ".join(map(str, counted.reasoning_tokens)), counted.reasoning_tokens.count),
            "completion_tokens": counted.completion_tokens,
            "prompt_tokens": counted.prompt_tokens,
            "estimated": False,
        }
        tokens = self.reply.reasoning_tokens
        actual = {**usage, "counted_tokens": tokens, "reasoning_tokens": tokens, "estimated": self.reply.estimated}
        return _compared(exact | expected, actual)

    async def at_the_engine_alone(self):
        """Sends the same request straight to the engine, and gives that exchange."""
        client = self.asker.client
        earlier = len(client.engine.transcripts(self.tag))
        async with client.session.post(client.engine.url + CHAT, json=self.engine_body) as response:
            reply = _read_engine_reply(response.status, await response.text())
        legs = client.engine.transcripts(self.tag)[earlier:]
        return Exchange(self.asker, self.tag, self.engine_body, self.engine_body, reply, legs)


def _compared(expected, actual):
    return {name: (value, actual[name]) for name, value in expected.items() if name in actual and value != actual[name]}


def _has_arguments(event):
    """Whether an event of any API's stream adds to a call's arguments."""
    if "choices" in event:
        calls = (call for choice in event["choices"] for call in choice.get("delta", {}).get("tool_calls") or ())
        return any(call["function"].get("arguments") for call in calls)
    if event.get("type") == "content_block_delta":
        return bool(event["delta"].get("partial_json"))
    return event.get("type") == "response.function_call_arguments.delta" and bool(event["delta"])


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _read_engine_reply(status, text):
    """Joins an engine's reply, without holding it to the proxy's contract."""
    result = Result(status, {}, text)
    if status != 200:
        result.error = text
        return result
    lines = [line.removeprefix("data: ") for line in text.split("\n")]
    for event in (json.loads(line) for line in lines if line.startswith("{")):
        result.error = result.error or event.get("error")
        for choice in event.get("choices", ()):
            said = result.choices.setdefault(choice["index"], Said())
            finish, said.finish = said.finish, None
            add_choice(said, choice, choice.get("delta") or choice.get("message") or {})
            said.finish = said.finish or finish
    return result
