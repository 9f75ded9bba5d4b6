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
from tests.support.harness import checked, proxy_before

COMMAND_CHECK = "thinkproxy_check"
CHECK_NAMES = [COMMAND_CHECK, *CHECKS]
AT_ONCE = 20
QUIET_PACE = 0.01  # seconds a token


def run_set_up(set_up, names):
    """Gives the `Outcome` of those of the named checks that apply to the set-up."""
    began = time.monotonic()
    checks = [CHECKS[name] for name in names if name in CHECKS]
    checks = [check for check in checks if check.applies(set_up, FAMILIES[set_up.family])]
    try:
        with set_up.serve() as engine, structlog.testing.capture_logs():
            started = time.monotonic()
            cells = asyncio.run(_run_checks(set_up, engine, checks, COMMAND_CHECK in names))
    except Exception:
        started, cells = time.monotonic(), [Cell("start", FAILED, details=[traceback.format_exc()])]
    return Outcome(set_up.name, cells, round(started - began, 1), round(time.monotonic() - started, 1))


async def _run_checks(set_up, engine, checks, judge_the_command):
    report = await checked(engine)
    engine_splits = any(model.get("evidence") == "engine" for model in report["backends"][0]["models"])
    places = asyncio.Semaphore(AT_ONCE)

    async with proxy_before(engine) as client:

        async def run_once(check, stream, seconds_per_token):
            async with places:
                return await _run_once(check, Asker(client, set_up, stream, seconds_per_token), engine_splits)

        async def run_with_others(check):
            return _worse(*await asyncio.gather(run_once(check, True, 0), run_once(check, False, 0)))

        async def run_quietly(check):
            return _worse(await run_once(check, True, QUIET_PACE), await run_once(check, False, QUIET_PACE))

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
    return [*cells, _judge_the_command(report, cells)] if judge_the_command else cells


async def _run_once(check, asker, engine_splits):
    ways = ["streamed" if asker.stream else "whole"]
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


def _worse(streamed, whole):
    """Makes one cell of a check's two runs."""
    worse = max(streamed, whole, key=lambda cell: [PASSED, EXCUSED, FAILED].index(cell.verdict))
    worse.ways = [way for cell in (streamed, whole) if cell.verdict == worse.verdict for way in cell.ways]
    return worse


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


def _judge_the_command(report, cells):
    """`thinkproxy check` must report a problem if a check failed, and none if all passed."""
    failed = [cell.check for cell in cells if cell.verdict == FAILED]
    if report["ok"] and failed:
        return Cell(COMMAND_CHECK, FAILED, details=[f"it says 'No problems', but these failed: {', '.join(failed)}"])
    if not report["ok"] and all(cell.verdict == PASSED for cell in cells):
        (backend,) = report["backends"]
        problems = [problem["what"] for part in (backend, *backend["models"]) for problem in part["problems"]]
        return Cell(COMMAND_CHECK, FAILED, details=[f"every check passed, but it reports: {problems}"])
    return Cell(COMMAND_CHECK, PASSED)
