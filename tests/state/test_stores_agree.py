"""Drives the local store and the Redis store with the same operations, and compares every result.

The rules are written twice, in Python and in Lua, and this test keeps the two alike. The stores are meant to differ
in these ways, which the test stays clear of:

- Claims and leases. Only Redis lets another proxy take a stream over, so only it fences an old owner's batches and
  reports. Here a stream has one owner, whose lease never runs out, and a report names no owner.
- Charges. Each store charges for what it holds, so Redis also charges for a stream's request and journal, a turn's
  JSON and a session's totals. Here a record is tiny or a whole number of units, and the limit lies halfway between
  two such numbers, so those few bytes decide nothing.
- Ties. Redis knows a record's last use only to the millisecond, and takes the turns and sessions of one write in no
  fixed order. So operations are a millisecond apart, and a write that may evict has one report and one turn.
- The time for which a reader keeps an ended stream from eviction. Here it never runs out.
- The order of a session's live streams, which is not defined.
"""

import asyncio
import time
from collections import Counter
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from state.local.store import LocalStore
from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.responses import NewResponse, Segment
from state.store import COUNTS, Limits, Report
from state.streams import Batch, Status, Verdict

UNIT = 10_000
LIMITS = Limits(scope_bytes=UNIT * 5 // 2)  # room for two units of each kind of record
HOUR = 3600
ONES = dict.fromkeys(COUNTS, 1)

# ROOMY has tiny records and two sessions, so it never evicts. TIGHT does so all the time.
ROOMY, TIGHT = "roomy", "tight"
SESSIONS = ["s1", "s2", "s3"]
TURNS = ["t1", "t2", "t3", "t4"]
REQUESTS = ["r1", "r2", "r3"]  # a resumable stream has the id of its request
RESPONSES = ["p1", "p2", "p3", "p4"]
PATHS = ["a", "ab", "ac", "abd", "e"]  # a segment's parent is its path without the last letter

scopes, turns, requests = st.sampled_from([TIGHT, ROOMY]), st.sampled_from(TURNS), st.sampled_from(REQUESTS)
sessions, writers = st.sampled_from(SESSIONS), st.sampled_from(["w1", "w2"])
responses, units = st.sampled_from(RESPONSES), st.sampled_from([0, 1, 1, 3])
small_thoughts = st.sampled_from(["x", 'é "\\\n\0😀', ""])
large_thoughts = st.sampled_from([("x", 1), ("y", 1), ("x", 2), ("x", 3), ("", 0)]).map(lambda t: t[0] * t[1] * UNIT)
statuses = st.integers(0, 9).map(lambda n: {"phase": "thinking", **dict(zip(COUNTS, (n, 2 * n, 3 * n), strict=True))})


def reports(session_names, thoughts, thoughtless):
    session = st.sampled_from([*session_names, None])
    live = st.builds(Report, requests, session, statuses, began=st.just(0))
    ended = st.builds(
        Report, requests, session, statuses, st.just(True), thoughts, thoughtless=thoughtless, began=st.just(0)
    )
    return ended | live


small_reports = reports(SESSIONS[:2], st.dictionaries(turns, small_thoughts, max_size=2), st.lists(turns, max_size=1))
large_reports = reports(SESSIONS, st.dictionaries(turns, large_thoughts, min_size=1, max_size=1), st.just([]))


class BothStores(RuleBasedStateMachine):
    def __init__(self, run, remote):
        super().__init__()
        self.run = run
        self.stores = LocalStore(LIMITS, 1 << 30), remote
        self.numbers = Counter()  # the number of each writer's latest final report
        self.writes = []
        self.appends = []
        self.adds = []
        self.batch_counts = Counter()  # how many batches each stream's owner has had stored

    def both(self, operation, comparable=lambda result: result):
        """Applies an operation to each store, and returns the result that they must share."""
        local, remote = (comparable(self.run(operation(store))) for store in self.stores)
        assert local == remote
        time.sleep(0.001)
        return local

    def write(self, scope, writer, batch):
        """Numbers the reports as a `Reporter` would, and sends them."""
        numbered = []
        for report in batch:
            self.numbers[writer] += report.ended
            numbered.append(replace(report, number=self.numbers[writer]))
        self.writes.append((scope, writer, numbered))
        self.send(scope, writer, numbered, age=0)

    def send(self, scope, writer, batch, age):
        """Sends reports of requests that began `age` seconds ago: after every erasure so far, or before them all."""
        dated = [replace(report, began=time.monotonic() - age) for report in batch]
        self.both(lambda store: store.write(scope, writer, dated))
        for name in {report.session for report in batch} - {None}:
            self.read_session(scope, name)

    def append(self, scope, name, batch):
        def comparable(receipt):
            return receipt.verdict, receipt.verdict is Verdict.STORED and receipt.unread_seconds < HOUR

        verdict, _ = self.both(lambda store: store.streams.append(scope, name, "owner", batch), comparable)
        return verdict

    @rule(writer=writers, batch=st.lists(small_reports, min_size=1, max_size=3))
    def write_a_batch(self, writer, batch):
        self.write(ROOMY, writer, batch)

    @rule(writer=writers, several=st.lists(large_reports, min_size=1, max_size=3))
    def write_large_thoughts(self, writer, several):
        for report in several:
            self.write(TIGHT, writer, [report])

    @rule(order=st.permutations(TURNS), session=sessions)
    def recall_between_writes(self, order, session):
        """Fills the scope with two turns, recalls the older, and then writes a third, which must evict one."""
        first, second, third = (Report("r1", session, ONES, True, {turn: "x" * UNIT}) for turn in order[:3])
        self.write(TIGHT, "w1", [first])
        self.write(TIGHT, "w1", [second])
        self.recall(TIGHT, order[:1])
        self.write(TIGHT, "w1", [third])
        self.recall(TIGHT, TURNS)

    @rule(scope=scopes, writer=writers, turn=turns)
    def write_a_thoughtless_turn(self, scope, writer, turn):
        self.write(scope, writer, [Report("r1", None, ONES, ended=True, thoughtless=[turn])])

    @precondition(lambda self: self.writes)
    @rule(back=st.integers(0, 5), age=st.sampled_from([HOUR, 0]))
    def write_again(self, back, age):
        """Repeats an earlier write, which later ones may have overtaken, or an erasure may have voided."""
        self.send(*self.writes[-1 - back % len(self.writes)], age)

    @rule(scope=scopes, wanted=st.lists(turns, min_size=1, max_size=3).map(sorted))
    def recall(self, scope, wanted):
        """Asks in the order of the names, which is how Redis breaks a tie."""
        self.both(lambda store: store.recall(scope, wanted))

    @rule(scope=scopes, name=sessions)
    def read_session(self, scope, name):
        self.both(
            lambda store: store.session(scope, name),
            lambda session: session and (session.usage, sorted(session.streams, key=str)),
        )

    @rule(scope=scopes, name=sessions, running=st.none() | requests)
    def erase(self, scope, name, running):
        """Erases a session. A request that was running in it may then end, with a report that is void."""
        self.both(lambda store: store.erase(scope, name))
        if running:
            self.numbers["w1"] += 1
            report = Report(running, name, ONES, True, {"t1": "late"}, self.numbers["w1"])
            self.send(scope, "w1", [report], age=HOUR)

    @rule(
        scope=scopes,
        name=requests,
        session=st.sampled_from([*SESSIONS[:2], None]),
        large=st.booleans(),
        status=st.sampled_from([Status.OPEN, Status.DONE]),
    )
    def append_events(self, scope, name, session, large, status):
        number = self.batch_counts[scope, name]
        events = b"%d \xff" % len(self.appends) + b"x" * (UNIT if large and scope == TIGHT else 0)
        request = b"" if number else b"request"
        batch = Batch(number, events, 2 * number + 2, b"journal", b"checkpoint", request, session, status, HOUR)
        self.appends.append((scope, name, batch))
        self.batch_counts[scope, name] += self.append(scope, name, batch) is Verdict.STORED

    @rule(order=st.permutations(REQUESTS), status=st.sampled_from([Status.OPEN, Status.DONE]), read=st.booleans())
    def crowd_streams(self, order, status, read):
        """Adds to three streams in a scope with room for two. The first may end, with or without a reader."""
        self.append_events(TIGHT, order[0], None, True, Status.OPEN)
        if read:
            self.read_stream(TIGHT, order[0], 0)
        self.append_no_events(TIGHT, order[0], status, gap=False)
        for name in order[1:]:
            self.append_events(TIGHT, name, None, True, Status.OPEN)

    @precondition(lambda self: self.appends)
    @rule(back=st.integers(0, 5))
    def append_again(self, back):
        self.append(*self.appends[-1 - back % len(self.appends)])

    @rule(
        scope=scopes,
        name=requests,
        status=st.sampled_from([Status.OPEN, Status.DONE, Status.BROKEN]),
        gap=st.booleans(),
    )
    def append_no_events(self, scope, name, status, gap):
        """Sets a stream's status. With `gap`, the batch's number says that the store has missed one."""
        self.append(scope, name, Batch(self.batch_counts[scope, name] + gap, status=status, lease=HOUR))

    @rule(scope=scopes, name=requests, first_batch=st.integers(0, 3))
    def read_stream(self, scope, name, first_batch):
        self.both(lambda store: store.streams.read(scope, name, first_batch))

    @rule(scope=scopes, name=requests)
    def cancel(self, scope, name):
        self.both(lambda store: store.streams.cancel(scope, name))

    def add(self, scope, response, age=0):
        dated = replace(response, began=time.monotonic() - age)
        self.both(lambda store: store.responses.add(scope, dated))

    @rule(
        scope=scopes,
        session=st.sampled_from([*SESSIONS[:2], None]),
        path=st.sampled_from(PATHS),
        steps=st.lists(st.tuples(responses, units, units, st.booleans()), min_size=1, max_size=3),
    )
    def add_responses(self, scope, session, path, steps):
        """Adds a response for each of a path's last few segments. Their parent may be missing."""
        unit = UNIT if scope == TIGHT else 1
        for end, (name, record, items, running) in enumerate(steps[: len(path)], max(len(path) - len(steps), 0) + 1):
            content = b"%d" % len(self.adds) + b"x" * unit * min(items, 2)
            segment = Segment(path[:end], path[: end - 1] or None, content)
            self.adds.append((scope, NewResponse(name, b"\xff" * unit * record, segment, running, session, 0)))
            self.add(*self.adds[-1])

    @precondition(lambda self: self.adds)
    @rule(back=st.integers(0, 5), age=st.sampled_from([HOUR, 0]))
    def add_again(self, back, age):
        self.add(*self.adds[-1 - back % len(self.adds)], age)

    @rule(scope=scopes, name=responses, size=units)
    def finish_response(self, scope, name, size):
        record = b"y" * size * (UNIT if scope == TIGHT else 1)
        self.both(lambda store: store.responses.finish(scope, name, record))

    @rule(scope=scopes, name=responses, history=st.booleans())
    def get_response(self, scope, name, history):
        self.both(lambda store: store.responses.get(scope, name, history=history))

    @rule(scope=scopes, name=responses, wanted=st.permutations(PATHS))
    def delete_response(self, scope, name, wanted):
        self.both(lambda store: store.responses.delete(scope, name))
        self.both(lambda store: store.responses.longest_known(scope, wanted))

    @rule(offer=st.binary(max_size=2))
    def share_a_secret(self, offer):
        self.both(lambda store: store.shared_secret(offer))

    def teardown(self):
        """Compares all that the stores hold, and then erases each session to compare what it owned."""

        async def contents(store, scope):
            streams = [await store.streams.read(scope, name, 0) for name in REQUESTS]
            stored = [await store.responses.get(scope, name, history=True) for name in RESPONSES]
            segments = [await store.responses.longest_known(scope, [path]) for path in PATHS]
            return await store.recall(scope, TURNS), streams, stored, segments

        for scope in (TIGHT, ROOMY):
            for name in SESSIONS:
                self.both(lambda store, scope=scope: contents(store, scope))
                self.read_session(scope, name)
                self.erase(scope, name, running=None)
            self.both(lambda store, scope=scope: contents(store, scope))


def test_the_stores_agree(redis, monkeypatch):
    for module in ("state.local.store", "state.redis.store"):
        monkeypatch.setattr(f"{module}.SESSION_BYTES", UNIT)  # so that sessions are evicted too
    for module in ("state.local.streams", "state.redis.streams"):
        monkeypatch.setattr(f"{module}.LEASE_SECONDS", HOUR)
    monkeypatch.setattr("state.store.LIVE_SECONDS", HOUR)  # so that a slow run makes no stream look lost

    with asyncio.Runner() as runner:
        connection = Connection(redis.url, 30, lambda: None)
        runner.run(connection.start())

        def machine():
            redis.client.flushall()
            return BothStores(runner.run, RedisStore(connection, LIMITS))

        try:
            run_state_machine_as_test(machine, settings=settings(max_examples=30, stateful_step_count=50))
        finally:
            runner.run(connection.close())
