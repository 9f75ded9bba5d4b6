"""Tool calls on real engines that do not simply return them as text: gpt-oss, Mistral's tokenizer, and a vLLM flag.

The matrix covers gpt-oss with no parser flags, on every API. These tests add lost engines and the other flags.
"""

import asyncio
import json

import pytest

from tests.contract.test_failover import counts
from tests.engines import rig
from tests.engines.gateway import gateway_before
from tests.support.harness import CITY, TOOLS, checked, proxy_before

THOUGHT, ANSWER = "Hm, a tool.", "It is five."
CALL = ["get_weather", '{"city": "Paris"}']
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
LOST = b'data: {"error": {"message": "The engine is lost.", "code": 500}}\n'


@pytest.fixture(scope="module", params=["vllm", "sglang+parser"])
def harmony(request):
    """gpt-oss with a reasoning parser, which vLLM always has for it, and with no tool parser."""
    name, _, parser = request.param.partition("+")
    with rig.serve_puppet(name, "gpt-oss", tool_parser=False, reasoning_parser=bool(parser)) as running:
        yield running


class Breaker:
    """Ends one stream with an error once it has given some tokens."""

    def __init__(self):
        self.tokens_left = None

    def __call__(self, line):
        if self.tokens_left is None or b'"token_ids":[' not in line:
            return line
        self.tokens_left -= len(json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"])
        if self.tokens_left >= 0:
            return line
        self.tokens_left = None
        return LOST


async def test_a_call_arrives_and_keeps_to_the_request(harmony):
    calls = harmony.script(thought=THOUGHT, call=True)
    reluctant = harmony.script(thought=THOUGHT, call=True, reluctant=True)
    other_key = harmony.script(thought=THOUGHT, call=True, calls=[("get_weather", {"town": "Rome"})])
    async with proxy_before(harmony) as client:
        for reply in await asyncio.gather(
            client.both(calls, tools=TOOLS),
            client.both(reluctant, tools=TOOLS, tool_choice="required"),
            client.both(other_key, tools=STRICT),
        ):
            assert (reply.split, reply.calls, reply.finish) == ((THOUGHT, ""), [CALL], "tool_calls")
        reply = await client.both(harmony.script(thought=THOUGHT, answer=ANSWER), tools=STRICT)
        assert (reply.split, reply.calls, reply.finish) == ((THOUGHT, ANSWER), [], "stop")


async def test_a_schema_that_makes_no_grammar_leaves_the_arguments_free(harmony, log):
    broken = {"type": "object", "properties": {"city": {"$ref": "#/missing"}}, "required": ["city"]}
    tools = [{**tool, "function": {**tool["function"], "parameters": broken}} for tool in TOOLS]
    tag = harmony.script(thought=THOUGHT, call=True, reluctant=True)
    async with proxy_before(harmony) as client:
        reply = await client.both(tag, tools=tools, tool_choice="required")
    assert (reply.calls, log[-1]["skipped"]) == ([CALL], "tool_grammar")


@pytest.mark.parametrize("budget", [0, 2])
async def test_a_required_call_follows_a_cut(harmony, budget):
    tag = harmony.script(thought=THOUGHT, call=True, reluctant=True)
    async with proxy_before(harmony) as client:
        reply = await client.both(tag, tools=TOOLS, tool_choice="required", thinking_budget=budget)
    assert (reply.content, reply.calls, reply.reasoning_tokens) == ("", [CALL], budget)


@pytest.mark.parametrize("required", [True, False], ids=["required", "strict"])
async def test_the_grammar_goes_on_from_wherever_an_engine_is_lost(harmony, required, log):
    """Each place up to the call's arguments is tried, and for an answer each place in it too."""
    tag = harmony.script(thought=THOUGHT, answer=ANSWER, call=required, reluctant=required)
    fields = {"tools": STRICT, "tool_choice": "required" if required else "auto", "stream": True}
    breaker = Breaker()
    async with (
        gateway_before(harmony, change_reply=breaker) as one,
        gateway_before(harmony, change_reply=breaker) as other,
        proxy_before(one, other) as client,
    ):
        unbroken = await client.chat(tag, **fields)
        assert (unbroken.split, unbroken.calls) == (((THOUGHT, ""), [CALL]) if required else ((THOUGHT, ANSWER), []))
        pieces = harmony.transcripts(tag)[0].pieces
        arguments = max(at for at, piece in enumerate(pieces) if b"<|message|>" in piece)
        for breaker.tokens_left in range(1, (arguments if required else len(pieces) - 2) + 1):
            place = breaker.tokens_left
            reply = await client.chat(tag, **fields)
            assert (reply.error, reply.choices, counts(reply)) == (None, unbroken.choices, counts(unbroken)), place
            assert log[-1]["failovers"] == 1, place


async def test_a_mistral_tokenizer_with_only_a_reasoning_parser():
    with rig.serve_puppet("vllm", "magistral", tool_parser=False, reasoning_parser=True) as engine:
        async with proxy_before(engine) as client:
            tag = engine.script(thought=THOUGHT, call=True)
            for choice in ("auto", "required"):
                reply = await client.both(tag, tools=TOOLS, tool_choice=choice)
                assert (reply.split, reply.calls) == ((THOUGHT, ""), [CALL])


async def test_a_mistral_tokenizer_with_its_tool_parser_is_left_in_charge():
    with rig.serve_puppet("vllm", "magistral") as engine:
        (model,) = (await checked(engine))["backends"][0]["models"]
    assert (model["tool_syntax"], model["tool_syntax_from"]) == (None, "the engine has its own tool parser")


async def test_a_vllm_that_leaves_out_the_tools_under_none():
    """The definitions are in an unusual order, with a key missing and one too many, since vLLM tidies them."""
    tools = [{"function": {"strict": False, "parameters": CITY, "name": "get_weather", "x": 1}, "type": "function"}]
    with rig.serve_puppet("vllm", tool_parser=False, flags=["--exclude-tools-when-tool-choice-none"]) as engine:
        tag = engine.script(thought=THOUGHT, call=True)
        async with proxy_before(engine) as client:
            for fields in ({}, {"tool_choice": "required"}, {"thinking_budget": 2}):
                assert (await client.both(tag, tools=tools, **fields)).calls == [CALL]
            body = client.body(tag, tools=tools)
            async with client.session.post(engine.url + "/tokenize", json=body) as response:
                prompt = (await response.json())["tokens"]
            assert all(each.prompt_ids[: len(prompt)] == prompt for each in engine.transcripts(tag))
