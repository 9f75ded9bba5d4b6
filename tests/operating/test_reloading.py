"""What SIGHUP applies of the config's tables, and what it says of the rest."""

import asyncio
import os
import signal

import pytest

from proxy.config import reloading, sources
from proxy.http import server
from proxy.http.app import create_app
from proxy.service import SERVICE
from tests.support.harness import (
    FOREVER,
    SUM_ANSWER,
    TOOLS,
    WEATHER,
    connected,
    proxy_process,
    until,
)
from tests.support.scripted import Engine


def logged(client, event):
    return [line for line in client.lines if line["event"] == event]


async def hang_up(client, workers=1):
    """Sends SIGHUP, and waits until every worker has logged the outcome."""
    client.lines.clear()
    client.process.send_signal(signal.SIGHUP)
    await until(lambda: len(logged(client, "reloaded") + logged(client, "reload_failed")) == workers, 60)


async def budgets(client, **fields):
    """The numbers of thinking tokens that some endless thoughts get, which reach the workers at random."""
    replies = await asyncio.gather(*(client.chat(FOREVER, max_tokens=60, **fields) for _ in range(6)))
    return {reply.reasoning_tokens for reply in replies}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
async def test_a_reload_applies_models_and_aliases_and_names_what_it_does_not(tmp_path, workers):
    (path := tmp_path / "c.toml").write_text('models = [{ match = "*", budget = 20 }, { match = "tiny-think" }]')
    async with (
        Engine("vllm") as engine,
        proxy_process("--backend", engine.url, "--workers", str(workers), "--config", str(path)) as client,
    ):
        await until(lambda: len(logged(client, "listening")) == workers, 60)
        assert ["shadows it" in line["what"] for line in logged(client, "config_warning")] == [True]
        assert await budgets(client) == {20}

        path.write_text("""
            heartbeat = 3
            max_streams = 1
            models = [{ match = "*", budget = 50, max_budget = 5 }]
            aliases = [{ name = "fast", model = "tiny-think", defaults = { thinking_budget = 2 } }]
        """)
        await hang_up(client, workers)
        assert set(logged(client, "reloaded")[0]["changed"]) == {"models", "aliases"}
        assert [line["settings"] for line in logged(client, "restart_needed")] == [
            ["heartbeat", "max_streams"]
        ] * workers
        assert "max_budget of 5" in logged(client, "config_warning")[0]["what"]
        assert (await budgets(client), await budgets(client, model="fast")) == ({5}, {2})

        path.write_text('models = [{ match = "*", budget = 9, format = "no-such" }]')
        await hang_up(client, workers)
        assert "no format 'no-such'" in logged(client, "reload_failed")[0]["problem"]
        assert await budgets(client) == {5}


@pytest.mark.slow
async def test_a_worker_that_starts_after_a_reload_has_the_last_good_settings(tmp_path):
    (path := tmp_path / "c.toml").write_text("")
    async with (
        Engine("vllm") as engine,
        proxy_process("--backend", engine.url, "--workers", "2", "--config", str(path)) as client,
    ):
        await until(lambda: len(logged(client, "listening")) == 2, 60)
        pids = [line["pid"] for line in logged(client, "listening")]
        for entry in ("budget = 5", 'budget = 9, format = "no-such"'):
            path.write_text(f'models = [{{ match = "*", {entry} }}]')
            await hang_up(client, 2)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        await until(lambda: len(logged(client, "listening")) == 2, 60)
        assert await budgets(client) == {5}


async def test_a_changed_pin_takes_effect_at_once_and_a_changed_budget_costs_no_probe(log):
    async with Engine("vllm") as engine:

        def settings(**entry):
            return sources.load({"backend": engine.url, "models": [{"match": "*", **entry}]}, {})

        def change(**entry):
            new = reloading.reload(app[SERVICE].settings, lambda: settings(**entry))
            app[SERVICE].reload(new.settings, new.catalogue)

        app = create_app(settings())
        async with server.listening(app, "127.0.0.1", 0) as url, connected(url) as client:
            assert (await client.chat(WEATHER, tools=TOOLS)).choices[0].finish == "tool_calls"
            change(budget=100)
            assert (await client.chat()).content == SUM_ANSWER
            assert sum(line["event"] == "model_probed" for line in log) == 1
            change(tool_syntax="none")
            assert "--tool-call-parser" in (await client.chat(WEATHER, tools=TOOLS)).error["message"]
            change(format="none")
            assert (await client.chat()).content.startswith("<think>")

            change(format="seed_oss")
            engine.requests.clear()
            waiting = asyncio.create_task(client.chat())
            await until(lambda: engine.requests)  # the probe with that pin has begun
            change()
            await waiting
            assert (await client.chat()).content == SUM_ANSWER


@pytest.mark.slow
async def test_a_reload_applies_the_general_settings_for_thinking(tmp_path):
    (path := tmp_path / "c.toml").write_text("")
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--config", str(path)) as client:
        assert (await client.chat(FOREVER, max_tokens=60)).content == ""
        path.write_text('answer_reserve = 20\nwrap_up = " Enough."\nstop_loops = true\nschema_after_thinking = false')
        await hang_up(client)
        assert logged(client, "restart_needed") == []
        thinking, answer = (await client.chat(FOREVER, max_tokens=60)).split
        assert thinking.endswith(" Enough.") and answer == "I have thought enough."
