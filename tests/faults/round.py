"""One round of the fault run: it brings requests to random points, strikes, sends more, and judges every reply."""

import asyncio
import itertools
import signal
import time
import traceback
from dataclasses import dataclass, field

from tests.faults.asks import Ask
from tests.faults.client import Visit
from tests.support.apis import APIS
from tests.support.harness import until

# How often each fault is drawn. Those that take seconds to repair, or much CPU, are drawn less often.
# A fault's first word is the part that it strikes.
WEIGHTS = {
    "client cut": 4,
    "engine killed": 3,
    "engine error": 4,
    "engine 500": 3,
    "engine 429": 3,
    "engine hung": 1,
    "proxy killed": 1,
    "proxy paused": 1,
    "redis stalled": 1,
    "redis killed": 1,
    "neighbour prompt": 1,
    "neighbour reply": 1,
    "neighbour n": 1,
    "neighbour failing": 1,
    "log stalled": 2,
    "log closed": 2,
}
PATIENCE = 45  # seconds after which a request counts as stuck
_DELIVERIES = ["resumable", "stream", "whole"]
_GONE = ("stream_not_found", "stream_not_resumable", "connection_lost")
_LONG_TOKEN = "x" * 16384


def part_of(fault):
    return fault.split()[0]


@dataclass
class Outcome:
    ask: Ask
    faults: list = field(default_factory=list)  # those that met it
    is_neighbour: bool = False
    error: str = None
    excuse: str = None  # the documented limit that allows the error
    wrong: str = None  # what the proxy did wrong
    takeover: float = None  # seconds from the fault to the first event from the new owner


class Round:
    def __init__(self, deployment, number, chance, faults):
        self.deployment, self.number, self.chance, self.faults = deployment, number, chance, faults
        self.outcomes, self.wrongs = {}, []  # the first is by visit
        self.warnings = []  # the proxies' own, which are kept if anything went wrong
        self._names = (f"r{number}x{n}" for n in itertools.count())
        self._repairs, self._lost_replica = [], None

    async def play(self):
        chance = self.chance
        for delivery in ("resumable", "resumable", chance.choice(_DELIVERIES)):
            ask = Ask.draw(chance, next(self._names), delivery)
            ask.hold_somewhere(chance)
            self._send(ask)
        await until(lambda: all(map(_is_waiting, self.outcomes)), PATIENCE)
        # The requests stay open for as long as a neighbour takes. For other faults they may be moving again.
        if "neighbour" not in map(part_of, self.faults) and chance.random() < 0.5:
            self._release()
            await asyncio.sleep(chance.uniform(0, 0.02))
        self._struck = time.monotonic()
        for fault in self.faults:
            met = await getattr(self, f"_strike_{part_of(fault)}")(fault.split()[1])
            for visit in met:
                self.outcomes[visit].faults.append(fault)
        self._release()
        for _ in range(3 if {"engine 500", "engine 429"} & set(self.faults) else 1):
            late = self._send(Ask.draw(chance, next(self._names), chance.choice(_DELIVERIES)))
            self.outcomes[late].faults += [f for f in self.faults if part_of(f) in ("redis", "log", "neighbour")]
        if "engine hung" in self.faults:
            await self._end_hang()
        await asyncio.wait([visit.task for visit in self.outcomes], timeout=PATIENCE)
        await self._judge()
        await asyncio.gather(*self._repairs)
        await self.deployment.repair()
        self.outcomes = list(self.outcomes.values())

    def _send(self, ask):
        replicas = self.chance.sample(self.deployment.replicas, 2)
        replicas.sort(key=lambda replica: replica is self._lost_replica)
        self.deployment.asks[ask.name] = ask
        self.outcomes[visit := Visit(self.deployment.session, replicas, ask)] = Outcome(ask)
        return visit

    def _release(self):
        for visit in self.outcomes:
            visit.ask.released.set()

    def _open(self):
        return [visit for visit in self.outcomes if not visit.task.done()]

    # Each of these strikes one part, and returns the requests that the fault meets.

    async def _strike_client(self, _):
        return [visit for visit in self._open()[:2] if visit.cut()]

    async def _strike_engine(self, how):
        engine = max(self.deployment.engines, key=lambda engine: len(engine.serving()))
        serving, running = engine.serving(), self._open()
        match how:
            case "killed":
                serving = engine.served()  # the end of a reply may still be on its way, and is then lost too
                await engine.stop()
            case "error":
                engine.failing = serving
            case "hung":
                engine.awake.clear()
            case status:
                engine.status, serving = int(status), ()
        return [visit for visit in running if visit.ask.name in serving]

    async def _strike_proxy(self, how):
        self._lost_replica = replica = next(iter(self.outcomes)).home
        met = [visit for visit in self._open() if visit.home is replica]
        if how == "killed":
            await replica.kill()
        else:
            self._pause(replica.process, self.chance.uniform(6, 8))
        return met

    async def _strike_redis(self, how):
        redis = self.deployment.redis
        if how == "killed":
            redis.kill()
            self._later(self.chance.uniform(0, 1), redis.start)
        else:
            self._pause(redis.process, self.chance.uniform(0.5, 2.5))
        return self._open()

    async def _strike_log(self, how):
        for replica in self.deployment.replicas:
            replica.log.stall() if how == "stalled" else replica.log.close()
        return self._open()

    async def _strike_neighbour(self, how):
        """Another key sends an oversized request, or a dozen that every engine fails, and waits for the replies."""
        chance, met, visits = self.chance, self._open(), []
        for _ in range(12 if how == "failing" else 1):
            ask = Ask(next(self._names), chance.choice(list(APIS)), chance.choice(_DELIVERIES), tools=True)
            match how:
                case "prompt":
                    ask.padding = " 🦜" + " more" * int(2 ** chance.uniform(20, 25) / 5)
                case "reply":
                    ask.thought = _long_thought(int(2 ** chance.uniform(6, 9)))
                case "n":
                    ask.api, ask.n, ask.thought = "chat", chance.choice([32, 64, 128]), _long_thought(8)
                case "failing":
                    for engine in self.deployment.engines:
                        engine.failing.add(ask.name)
            visits.append(visit := self._send(ask))
            self.outcomes[visit].is_neighbour = True
        await asyncio.wait([visit.task for visit in visits], timeout=PATIENCE)
        return [visit for visit in met if not visit.task.done()]

    async def _end_hang(self):
        """Wakes the engine once only those requests wait for it that no other could continue. They must end whole."""
        deadline = time.monotonic() + PATIENCE
        while waiting := [visit.task for visit in self._open() if not self._is_in_call(visit.ask, visit.so_far())]:
            if time.monotonic() > deadline:
                self.wrongs.append(f"{len(waiting)} requests stayed with a hung engine")
                break
            await asyncio.wait(waiting, timeout=1)
        for engine in self.deployment.engines:
            engine.awake.set()

    def _is_in_call(self, ask, result):
        """Whether a reply has reached a call that the engine parses and the proxy streams, so that it cannot move."""
        streams_calls = self.deployment.engine_parses_calls and not self.deployment.holds_calls
        return streams_calls and any(map(ask.has_reached_calls, result.choices.values()))

    def _pause(self, process, seconds):
        process.send_signal(signal.SIGSTOP)
        self._later(seconds, lambda: process.send_signal(signal.SIGCONT))

    def _later(self, seconds, repair):
        async def wait():
            await asyncio.sleep(seconds)
            await asyncio.to_thread(repair)

        self._repairs.append(asyncio.create_task(wait()))

    async def _judge(self):
        troubled = set().union(*(engine.troubled for engine in self.deployment.engines))
        for visit, outcome in self.outcomes.items():
            if visit.ask.name in troubled:
                outcome.faults += [f for f in self.faults if part_of(f) == "engine" and f not in outcome.faults]
            try:
                await self._judge_one(visit, outcome)
            except AssertionError as error:
                outcome.wrong = str(error)[:1000] or traceback.format_exc(-1)
                self.wrongs.append(f"{visit.ask}, which met {outcome.faults}: {outcome.wrong}")
            visit.task.cancel()
            visit.ask.padding = visit.ask.thought = ""  # the outcomes are kept, and these may be huge
        for replica in self.deployment.replicas:
            if replica.process.returncode is not None and replica is not self._lost_replica:
                self.wrongs.append(f"a proxy exited with {replica.process.returncode}")
            lines = replica.log.lines
            self.wrongs += [
                f"a proxy logged {line}" for line in lines if line["event"] in ("internal_error", "not_json")
            ]
            self.warnings += [line for line in lines if self.wrongs and line.get("level") != "info"]

    async def _judge_one(self, visit, outcome):
        assert visit.task.done(), f"it is stuck after {len(visit.frames)} events"
        result = visit.task.result()
        visit.ask.check(result)
        parts = set(map(part_of, outcome.faults))
        if result.error:
            outcome.error = str(result.error.get("code"))
            outcome.excuse = self._excuse(outcome, parts, result)
            assert outcome.excuse, f"it ended in {result.error}"
        elif visit.ask.delivery == "resumable" and not outcome.is_neighbour:
            if "redis" not in map(part_of, self.faults):
                other = next(r for r in reversed(self.deployment.replicas) if r is not self._lost_replica)
                stored = await visit.replay(other) if visit.stream_id else "no id"
                assert stored == visit.frames, f"it cannot be read again: {str(stored)[:200]}"
            if parts == {"proxy"} and len(self.faults) == 1:
                before, after = max(itertools.pairwise(visit.times), key=lambda pair: pair[1] - pair[0])
                outcome.takeover = after - self._struck if after - max(before, self._struck) > 1 else None

    def _excuse(self, outcome, parts, result):
        """Returns the documented limit that allows this request to end in an error, if there is one."""
        lost_connection = parts & {"client", "proxy"}
        if outcome.is_neighbour:
            return "it is the bad neighbour"
        if outcome.ask.delivery != "resumable" and lost_connection and outcome.error == "connection_lost":
            return "it is not resumable"
        if lost_connection and "redis" in parts and outcome.error in _GONE:
            return "it lost Redis and its connection"
        if outcome.error == "cannot_continue" and parts & {"engine", "proxy"} and self._is_in_call(outcome.ask, result):
            return "the engine's parser had begun a call"
        return None


def _is_waiting(visit):
    """Whether the engine holds this request and its client has the start of it, or else it has ended."""
    return visit.task.done() or (visit.ask.held and (visit.frames or visit.ask.delivery == "whole"))


def _long_thought(tokens):
    return " ".join(f"{n} ?? {_LONG_TOKEN}" for n in range(tokens))
