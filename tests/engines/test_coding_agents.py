"""Real Codex, Claude Code and opencode finish a task through the proxy, on real vLLM and SGLang."""

import asyncio
import contextlib
import itertools
import re

import pytest

from tests.engines import rig
from tests.engines.agents.clients import AGENTS, ClaudeCode, Codex
from tests.engines.agents.isolation import isolated
from tests.engines.agents.relay import EngineRelay
from tests.engines.agents.task import FAMILY, LAST_WORDS, RESULT, RESULT_PATH, Task
from tests.support.harness import proxy_before

CONTEXT, BUDGET = 65536, 100
RAMBLING = " Wait, let me check that again." * 40
CHECKING = " Let me check." * 8
LOST = " lost"
SHORTEST_PROMPT = 2000  # of a turn; a request for a title has no tools, and is far shorter
PADDING = ("0123456789" * 9 + "\n") * 100  # each character is a token, and no agent shortens a result of this size

# opencode is slow to start, so on the two APIs that the other agents cover it begins on only one engine each.
LEFT_OUT = {("opencode-responses", "vllm"), ("opencode-messages", "sglang")}
each_agent_and_engine = pytest.mark.parametrize(
    ("agent", "name"),
    [
        pytest.param(agent, name, id=f"{agent.name}-{name}")
        for agent, name in itertools.product(AGENTS, rig.ENGINES)
        if (agent.name, name) not in LEFT_OUT
    ],
)


@contextlib.contextmanager
def both_engines(parsers):
    """Gives both engines by name. With `parsers`, each has its tool parser, and vLLM its reasoning parser too."""
    # SGLang must read each prompt in one part, or the puppet records each part as a request.
    whole_prompts = [
        "--chunked-prefill-size",
        "-1",
        "--mem-fraction-static",
        "0.5",
        "--max-total-tokens",
        str(4 * CONTEXT),
    ]
    with (
        rig.serve_puppet("vllm", FAMILY, context=CONTEXT, tool_parser=parsers, reasoning_parser=parsers) as vllm,
        rig.serve_puppet("sglang", FAMILY, context=CONTEXT, tool_parser=parsers, flags=whole_prompts) as sglang,
    ):
        yield {"vllm": vllm, "sglang": sglang}


@pytest.fixture(scope="module")
def engines():
    """Both engines with no parser flags."""
    with both_engines(parsers=False) as running:
        yield running


@pytest.fixture(scope="module")
def engines_with_parsers():
    with both_engines(parsers=True) as running:
        yield running


@contextlib.asynccontextmanager
async def pool_that_loses(first, second):
    """Gives a proxy and the URLs of its two backends. The first serves until it writes `LOST`, and then the second.

    The pool picks a backend by a hash of the agent's random session id. To fix the order, the second is down until
    just before the first is lost.
    """

    async def lose_the_first():
        await one.fell_silent.wait()
        other.reachable = True
        async with proxy.get("/ready"):  # this checks the backends' health
            one.cut()

    async with (
        EngineRelay(first, last_word=LOST).listening() as one,
        EngineRelay(second, reachable=False).listening() as other,
        proxy_before(one, other, models=[{"match": "*", "max_budget": BUDGET}]) as proxy,
    ):
        losing = asyncio.create_task(lose_the_first())
        try:
            yield proxy, [one.url, other.url]
        finally:
            losing.cancel()


def requests_in(log, agent):
    """Gives the log's lines for an agent's turns, which leaves out a request for a title."""
    lines = [line for line in log if line["event"] == "request" and line.get("route") == agent.route]
    return [line for line in lines if not 0 < line.get("prompt_tokens", 0) < SHORTEST_PROMPT]


@each_agent_and_engine
async def test_a_task_survives_budget_cuts_and_a_lost_engine(engines, agent, name, log):
    await assert_a_task_survives(engines, agent, name, log)


@pytest.mark.parametrize(("agent", "name"), [(Codex(), "vllm"), (ClaudeCode(), "sglang")], ids=["codex", "claude-code"])
async def test_a_task_survives_on_engines_that_parse_the_calls(engines_with_parsers, agent, name, log):
    await assert_a_task_survives(engines_with_parsers, agent, name, log)


async def assert_a_task_survives(engines, agent, name, log):
    """Runs a task with two budget cuts. The named engine is lost in the second turn, and the other finishes."""
    pool = sorted(engines.values(), key=lambda engine: engine.name != name)
    async with pool_that_loses(*pool) as (proxy, (lost, survivor)), isolated(proxy.url) as isolation:
        task = Task(agent, isolation, pool)
        fourth = task.turn("Fourth, I am done.", LAST_WORDS)
        third = task.turn(f"Third, I write.{RAMBLING}", f"Here goes.\n\n{task.write_result()}\n{task.read(fourth)}")
        second = task.turn(f"Second, I read on.{CHECKING} Nothing is{LOST}.{CHECKING}", task.read(third))
        first = task.first_turn(f"First, I read.{RAMBLING}", task.read(second))
        outcome = await agent.ask(isolation, f"Follow the files. {first.tag}", context=CONTEXT)
        assert (outcome.status, outcome.last_words) == (0, LAST_WORDS), outcome.printed
        assert isolation.path(RESULT_PATH).read_text(encoding="utf-8") == RESULT

        fifth = task.turn("Fifth, I am asked again.", "Yes.")
        again = await agent.ask(isolation, f"Sure? {fifth.tag}", context=CONTEXT, conversation=outcome.conversation)
        assert (again.status, again.last_words) == (0, "Yes."), again.printed

    # One request for each turn shows that the agent noticed nothing, and so never tried again.
    requests = requests_in(log, agent)
    assert [(line["backend"], line.get("leg_causes"), line.get("failovers")) for line in requests] == [
        (lost, "budget", None),
        (survivor, "failover", 1),
        (survivor, "budget", None),
        (survivor, None, None),
        (survivor, None, None),
    ]
    assert all(0 < line["reasoning_tokens"] <= BUDGET for line in requests)
    assert {line["session_id"] for line in requests} == {outcome.conversation}

    turns = [first, second, third, fourth]
    first_legs = [turn.transcripts()[0] for turn in turns]
    for number, transcript in enumerate(first_legs):
        assert [transcript.prompt.count(turn.opening) for turn in turns[:number]] == [1] * number
    assert not any("x-anthropic-billing-header" in leg.prompt for turn in [*turns, fifth] for leg in turn.transcripts())
    assert second.thought in first_legs[-1].prompt
    assert [turn.is_extended_by(following) for turn, following in itertools.pairwise(turns)] == [True] * 3

    # At a new question this template drops the earlier thinking. Nothing else may change.
    so_far = first_legs[-1].prompt + first_legs[-1].text
    before = re.sub(r"(?<=assistant\n)<think>.*?</think>\n\n", "", so_far, flags=re.S)
    assert fifth.transcripts()[0].prompt.startswith(before)


def overlong_task(task):
    """Gives the first turn of a task that reads more than the context holds, and the turn that sums it up."""
    turn = last = task.turn("I am done.", LAST_WORDS)
    summary = task.turn("I sum it up.", f"<summary>The files are read. Go on with {last.tag}</summary>")
    for _ in range(CONTEXT // len(PADDING)):
        turn = task.turn("I read on.", task.read(turn, PADDING), {task.agent.asks_for_summary: summary})
    return task.first_turn("First, I read.", task.read(turn)), summary


@each_agent_and_engine
async def test_an_agent_compacts_a_full_context_and_goes_on(engines, agent, name, log):
    """Codex is told the size of the context, and compacts in time. The others learn from the proxy's error."""
    async with proxy_before(engines[name]) as proxy, isolated(proxy.url) as isolation:
        first, summary = overlong_task(Task(agent, isolation, [engines[name]]))
        told = isinstance(agent, Codex)
        outcome = await agent.ask(isolation, f"Follow the files. {first.tag}", context=CONTEXT if told else None)

    # The exit status is left out, since opencode gives 1 after any error, even one that it has recovered from.
    assert outcome.last_words == LAST_WORDS, outcome.printed[-3000:]
    assert len(summary.transcripts()) == 1
    assert {line["status"] for line in requests_in(log, agent)} == ({200} if told else {200, 400})


@pytest.mark.parametrize("name", rig.ENGINES)
async def test_codex_names_a_full_context_that_it_did_not_expect(engines, name, log):
    """Codex compacts only by its own count, so it stops here. It prints an error that it does not know as raw JSON."""
    agent = Codex()
    async with proxy_before(engines[name]) as proxy, isolated(proxy.url) as isolation:
        first, _ = overlong_task(Task(agent, isolation, [engines[name]]))
        outcome = await agent.ask(isolation, f"Follow the files. {first.tag}")

    assert outcome.status == 1 and "Codex ran out of room" in outcome.printed
    assert [line["status"] for line in requests_in(log, agent)][-2:] == [200, 400]
