"""Tool calls that the proxy parses itself, on real engines that have no parser flags."""

import contextlib
import json

import pytest

from tests.engines import rig
from tests.engines.agents.relay import EngineRelay
from tests.engines.puppet.scripts import READY_MADE, ScriptFolder
from tests.support.apis import APIS
from tests.support.harness import TOOLS, checked, proxy_before, read_reply

FAMILY = "qwen3.6"  # its arguments are tagged, so the proxy must also remember how much JSON it has written
LONG_CALL = READY_MADE["longarguments"]
HALFWAY = b" lost"  # a word of the long argument


@pytest.fixture(scope="module", params=rig.ENGINES)
def bare(request):
    with rig.serve_puppet(request.param, FAMILY, tool_parser=False) as engine:
        yield engine


@contextlib.asynccontextmanager
async def pool_of(first, second):
    """Gives a client, and a coroutine function that brings the second backend up. Until then, the first serves."""
    async with EngineRelay(second, reachable=False).listening() as spare, proxy_before(first, spare) as client:

        async def bring_up():
            spare.reachable = True
            async with client.get("/ready"):  # this checks the backends' health
                pass

        yield client, bring_up


async def assert_the_call_survives(first, second, lose_the_first, api, log):
    async with pool_of(first, second) as (client, bring_up):
        client.api = api
        body = client.body("script:longarguments", stream=True, tools=TOOLS)
        async with client.post(client.path, body) as response:
            seen = await response.content.readuntil(HALFWAY)
            await bring_up()
            lose_the_first()
            text = (seen + await response.content.read()).decode()
    reply = read_reply(response.status, response.headers, text, api)

    assert (reply.split, reply.finish) == ((LONG_CALL["thought"], ""), "tool_calls")
    assert [[name, json.loads(arguments)] for name, arguments in reply.calls] == LONG_CALL["calls"]
    (line,) = (line for line in log if line["event"] == "request" and line.get("route") == client.path)
    assert (line["legs"], line["leg_causes"]) == (2, "failover")
    # The second engine was given the call so far, and did not begin it again.
    last_leg = second.transcripts("script:longarguments")[-1]
    assert HALFWAY in last_leg.turn_start and HALFWAY.decode() not in last_leg.text


async def test_an_engine_is_killed_in_the_middle_of_a_call(bare, log):
    with rig.serve_puppet(bare.name, FAMILY, tool_parser=False, step_seconds=0.05) as victim:
        await assert_the_call_survives(victim, bare, victim.kill, "chat", log)


@pytest.mark.parametrize("api", APIS)
async def test_a_connection_is_lost_in_the_middle_of_a_call(bare, api, log):
    async with EngineRelay(bare, last_word=" again").listening() as relay:
        await assert_the_call_survives(relay, bare, relay.cut, api, log)


async def test_check_shows_a_parsed_call(bare):
    ScriptFolder(bare.folder).call_when_asked_for_the_weather()
    report = await checked(bare)
    (model,) = report["backends"][0]["models"]
    assert report["ok"] and model["tool_syntax"]
    (call,) = model["tool_sample"]["tool_calls"]
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Paris"})
