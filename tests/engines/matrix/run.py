"""Runs the checks of one set-up: one engine, one proxy with no configuration, and `thinkproxy check`."""

import asyncio
import json
import time
import traceback

import structlog

from tests.engines.matrix.checks import CHECKS
from tests.engines.matrix.exchange import Asker, Mismatch
from tests.engines.matrix.excuses import excuse_for
from tests.engines.matrix.report import EXCUSED, FAILED, PASSED, Cell, Outcome
from tests.engines.puppet.families import FAMILIES
from tests.engines.puppet.scripts import ScriptFolder
from tests.support.harness import checked, proxy_before

COMMAND_CHECK = "thinkproxy_check"
CHECK_NAMES = [COMMAND_CHECK, *CHECKS]
AT_ONCE = 20
QUIET_PACE = 0.01  # seconds a token


def run_set_up(set_up, names):
    """Gives the `Outcome` of those of the named checks that apply to the set-up."""
    began = time.monotonic()
    checks = [CHECKS[name] for name in names if name in CHECKS]
    checks = [check for check in checks if check.is_for(set_up, FAMILIES[set_up.family])]
    try:
        with set_up.serve() as engine, structlog.testing.capture_logs():
            started = time.monotonic()
            cells = asyncio.run(_run_checks(set_up, engine, checks, COMMAND_CHECK in names))
    except Exception:
        started, cells = time.monotonic(), [Cell("start", FAILED, details=[traceback.format_exc()])]
    return Outcome(set_up.name, cells, round(started - began, 1), round(time.monotonic() - started, 1))


async def _run_checks(set_up, engine, checks, judge_the_command):
    if set_up.proxy_parses_calls:
        ScriptFolder(engine.folder).call_when_asked_for_the_weather()
    report = await checked(engine)
    engine_splits = any(model.get("evidence") == "engine" for model in report["backends"][0]["models"])
    places = asyncio.Semaphore(AT_ONCE)

    async with proxy_before(engine) as client:

        async def run_once(check, way, seconds_per_token):
            async with places:
                return await _run_once(check, Asker(client, set_up, *way, seconds_per_token), engine_splits)

        async def run_with_others(check):
            return _worst(await asyncio.gather(*(run_once(check, way, 0) for way in check.ways)))

        async def run_quietly(check):
            cells = []
            for way in check.ways:
                cells.append(await run_once(check, way, QUIET_PACE))
                if cells[-1].verdict == FAILED:  # the verdict is settled, and these runs are slow
                    break
            return _worst(cells)

        together = await asyncio.gather(*(run_with_others(check) for check in checks if not check.needs_quiet))
        cells = {cell.check: cell for cell in together}
        for check in checks:
            if check.needs_quiet:
                cells[check.name] = await run_quietly(check)
            if (busy := cells[check.name]).verdict == FAILED:
                # A busy engine joins tokens by chance, which upsets its parsers, and may answer an abort too late.
                # The other engine shares the machine, so that can happen even to a check that runs alone.
                cells[check.name] = quiet = await run_quietly(check)
                quiet.under_load = busy.details if quiet.verdict != FAILED else []
    cells = list(cells.values())
    return [*cells, _judge_the_command(report, cells, set_up.proxy_parses_calls)] if judge_the_command else cells


async def _run_once(check, asker, engine_splits):
    ways = [f"{asker.api} {'streamed' if asker.stream else 'whole'}"]
    try:
        try:
            await check.run(asker)
        except Mismatch as mismatch:
            reason, alone = await excuse_for(mismatch, engine_splits)
            verdict = EXCUSED if reason else FAILED
            return Cell(check.name, verdict, reason, ways, _describe(mismatch, alone))
    except Exception:
        return Cell(check.name, FAILED, None, ways, [traceback.format_exc()])
    return Cell(check.name, PASSED)


def _worst(cells):
    """Makes one cell of a check's runs."""
    worst = max(cells, key=lambda cell: [PASSED, EXCUSED, FAILED].index(cell.verdict))
    worst.ways = [way for cell in cells if cell.verdict == worst.verdict for way in cell.ways]
    return worst


def _describe(mismatch, alone):
    exchange = mismatch.exchange
    lines = [f"request: {json.dumps(exchange.body, ensure_ascii=False)}"]
    for aspect, (expected, actual) in mismatch.differences.items():
        lines.append(f"{aspect}: expected {expected!r}, got {actual!r}")
    for number, leg in enumerate(exchange.legs, 1):
        lines.append(f"leg {number}: {_describe_leg(leg)}")
    if alone:
        lines.append(f"the engine alone gave: {alone.reply.error or alone.reply.choices.get(0)}")
        lines += [f"the engine alone: {_describe_leg(leg)}" for leg in alone.legs]
    return lines


def _describe_leg(leg):
    overruled = ", overruled by a grammar or a ban" if leg.overruled else ""
    return f"after {leg.prompt[-70:]!r} the model wrote {leg.text[:300]!r}{overruled}"


def _judge_the_command(report, cells, proxy_parses_calls):
    """`thinkproxy check` must report a problem if a check failed, and none if all passed.

    Where the proxy parses the calls, it must also show their syntax and a parsed call.
    """
    (backend,) = report["backends"]
    shown = [
        each for each in backend["models"] if each.get("tool_syntax") and each.get("tool_sample", {}).get("tool_calls")
    ]
    if proxy_parses_calls and not shown:
        return Cell(COMMAND_CHECK, FAILED, details=[f"it shows no parsed call: {backend['models']}"])
    failed = [cell.check for cell in cells if cell.verdict == FAILED]
    if report["ok"] and failed:
        return Cell(COMMAND_CHECK, FAILED, details=[f"it says 'No problems', but these failed: {', '.join(failed)}"])
    if not report["ok"] and all(cell.verdict == PASSED for cell in cells):
        problems = [problem["what"] for part in (backend, *backend["models"]) for problem in part["problems"]]
        return Cell(COMMAND_CHECK, FAILED, details=[f"every check passed, but it reports: {problems}"])
    return Cell(COMMAND_CHECK, PASSED)
