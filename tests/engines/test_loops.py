"""Loops in the thinking, on the real engines."""

from middleware.output import loops
from tests.engines.puppet.scripts import Script

SENTENCE = "Wait, let me check that again. "


async def test_a_loop_gets_an_answer(puppet_client, monkeypatch, log):
    # The real window would take thousands of tokens to fill.
    monkeypatch.setattr(loops, "WINDOW", 768)
    monkeypatch.setattr(loops, "INTERVAL", 64)
    tag = puppet_client.engine.script(thought=SENTENCE, repeat=100)
    reply = await puppet_client.chat(tag, stop_loops=True, stream=True, max_tokens=2000)
    assert (reply.content, reply.finish, log[-1]["leg_causes"]) == (Script.answer, "stop", "loop")
    assert (SENTENCE * 60).startswith(reply.thinking) and len(reply.thinking) >= 768 and not reply.estimated

    cycles = {"repetition_detection": {"max_pattern_size": 40, "min_count": 3}, "max_tokens": 200}
    if puppet_client.engine.name == "vllm":
        assert (await puppet_client.chat(tag, **cycles)).finish == "repetition"
        for fields in ({"stop_loops": True}, {"answer_reserve": 30}):
            reply = await puppet_client.both(tag, **cycles, **fields)
            assert (reply.content, reply.finish, log[-1]["leg_causes"]) == (Script.answer, "stop", "loop")
