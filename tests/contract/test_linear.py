"""Ten times the input takes at most ten times the calls. Calls are counted, since time is for the benchmark."""

import cProfile
import json
from pathlib import Path

import pytest

import proxy
from middleware import is_compiled
from tests.support.harness import answering, assistant, bearer, scripted, user

pytestmark = pytest.mark.skipif(is_compiled(), reason="calls inside compiled code cannot be counted")
OURS = tuple(str(Path(proxy.__file__).parent.with_name(name)) for name in ("proxy", "backends", "middleware", "state"))


def event(token, text="", finish=None, **delta):
    choice = {"index": 0, "delta": {"content": text, **delta}, "finish_reason": finish, "token_ids": [token]}
    return f"data: {json.dumps({'id': 'c', 'choices': [choice]})}\n\n".encode()


def call(arguments):
    return event(70, tool_calls=[{"index": 0, "id": "call_1", "function": {"name": "f", "arguments": arguments}}])


OPEN, CLOSE, WORD = event(3, "<think>"), event(4, "</think>"), event(70, " a")
BUDGET = {"thinking_budget": 10**6}
# For a size, the engine's events and the request's fields.
CASES = {
    "tokens without text": lambda n: (OPEN + event(70) * n, BUDGET),
    "thinking under a budget": lambda n: (OPEN + WORD * n, BUDGET),
    "newlines": lambda n: (OPEN + event(70, "\n") * n, {}),
    "beginnings of a marker": lambda n: (OPEN + event(70, "</thin") * n, {}),
    "markers": lambda n: ((OPEN + WORD + CLOSE) * n, BUDGET),
    "beginnings of a stop string": lambda n: (OPEN + CLOSE + WORD * n, {"stop": [" a a a b"]}),
    "a call's arguments": lambda n: (OPEN + WORD + CLOSE + call("x") * n, BUDGET),
    # The questions are long enough that both sizes are packed, which adds calls for each message.
    "messages": lambda n: (OPEN, {"messages": [user("Hi " * 120), assistant("<think>a</think>b")] * n + [user("Hi")]}),
}


@pytest.mark.parametrize("case", CASES)
async def test_calls_grow_linearly(case):
    async with scripted() as client:

        async def calls(size):
            events, fields = CASES[case](size)
            answering(client.engine, events, event(70, "a", "length"))
            with cProfile.Profile() as profile:
                assert (await client.chat(stream=True, headers=bearer("k"), **fields)).error is None
            ours = (row for row in profile.getstats() if getattr(row.code, "co_filename", "").startswith(OURS))
            return sum(row.callcount for row in ours)

        await client.chat(headers=bearer("k"), **BUDGET)
        usual = await calls(100)
        assert usual < await calls(1000) < 10 * usual
