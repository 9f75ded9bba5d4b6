"""Stored responses and the shared secret, in each kind of store."""

import time

import pytest

from state.absent import AbsentStore
from state.local.store import LocalStore
from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.responses import NewResponse, Segment, StoredResponse
from state.store import Limits, Unavailable

UNIT = b"x" * 10_000
THREE_UNITS = 35_000
SCOPE = "a"


@pytest.fixture
async def open_store():
    """Returns a function that opens a store from the settings for its kind."""
    opened = []

    async def open_one(settings, **limits):
        if not settings:
            return LocalStore(Limits(**limits), 1 << 30)
        opened.append(Connection(settings["redis"], 30, lambda: None))
        await opened[-1].start()
        return RedisStore(opened[-1], Limits(**limits))

    yield open_one
    for connection in opened:
        await connection.close()


@pytest.fixture
async def kept(store, open_store):
    """A store of each kind, with room for three units of each kind of record."""
    return await open_store(store, scope_bytes=THREE_UNITS)


@pytest.fixture
async def remote(redis, open_store):
    return await open_store({"redis": redis.url})


async def add(store, name, path, *, items=None, record=b"record", running=False, session=None, age=0):
    """Adds a response. Each letter of `path` stands for a segment, so the parent of "abc" is "ab"."""
    segment = Segment(path, path[:-1] or None, path[-1].encode() if items is None else items)
    return await store.responses.add(
        SCOPE, NewResponse(name, record, segment, running, session, time.monotonic() - age)
    )


async def add_turns(store, path, **options):
    """Adds a response for each segment of a path, with the name of that segment."""
    for end in range(1, len(path) + 1):
        assert await add(store, path[:end], path[:end], **options)


async def history(store, name):
    found = await store.responses.get(SCOPE, name, history=True)
    return found and b"".join(found.history)


async def known(store, *names):
    return [name for name in names if await store.responses.longest_known(SCOPE, [name]) == 0]


async def present(store, *names):
    return [name for name in names if await store.responses.get(SCOPE, name)]


def redis_key(name):
    return f"thinkproxy:v1:{{{SCOPE}}}:{name}"


async def test_a_response_is_read_with_or_without_its_history(kept):
    await add(kept, "first", "a", items=b"")
    await add(kept, "second", "ab", items=b"\xff\0", record=b"\xfe")
    assert await kept.responses.get(SCOPE, "second") == StoredResponse(b"\xfe", False, [])
    assert (await kept.responses.get(SCOPE, "second", history=True)).history == [b"", b"\xff\0"]
    assert await kept.responses.longest_known(SCOPE, ["a", "x", "ab", "abc"]) == 2
    assert await kept.responses.longest_known(SCOPE, []) == -1


async def test_another_scope_finds_nothing(kept):
    await add(kept, "r", "a", running=True)
    assert await kept.responses.longest_known("other", ["a"]) == -1
    assert not await kept.responses.get("other", "r")
    assert not await kept.responses.finish("other", "r", b"")
    assert not await kept.responses.delete("other", "r")
    assert (await kept.responses.get(SCOPE, "r")).running


async def test_a_stored_segment_is_used_and_a_missing_parent_is_refused(kept):
    await add_turns(kept, "ab")
    assert await kept.responses.add(SCOPE, NewResponse("again", b"", Segment("ab", "gone", b"other"), False, None, 0))
    assert await history(kept, "again") == b"ab"
    assert not await add(kept, "r", "xy", session="s")
    assert await present(kept, "r") == await known(kept, "xy") == [] and not await kept.session(SCOPE, "s")


async def test_a_response_finishes_once_and_a_repeated_add_changes_nothing(kept):
    assert await add(kept, "r", "a", running=True)
    assert [await kept.responses.finish(SCOPE, "r", record) for record in (b"1", b"1", b"2")] == [True, False, False]
    assert await add(kept, "r", "a", running=True)
    assert await kept.responses.get(SCOPE, "r") == StoredResponse(b"1", False, [])
    assert [await kept.responses.delete(SCOPE, "r") for _ in range(2)] == [True, False]
    assert await known(kept, "a") == []


async def test_deleting_erases_only_the_segments_that_nothing_needs(kept):
    await add_turns(kept, "abc")
    await add(kept, "ax", "ax")
    for name in ("a", "ab"):
        await kept.responses.delete(SCOPE, name)
    assert await history(kept, "abc") == b"abc"
    await kept.responses.delete(SCOPE, "abc")
    assert await known(kept, "a", "ab", "abc", "ax") == ["a", "ax"]
    await kept.responses.delete(SCOPE, "ax")
    assert await known(kept, "a", "ax") == []


async def test_the_least_recently_used_response_is_evicted_with_its_segment(kept):
    for name in "zyx":
        await add(kept, name, name, record=UNIT)
    await kept.responses.get(SCOPE, "z")
    await add(kept, "w", "w", record=UNIT)
    assert await present(kept, *"zyxw") == await known(kept, *"zyxw") == ["z", "x", "w"]


async def test_a_segment_is_evicted_with_its_responses_and_before_its_parent(kept):
    await add_turns(kept, "abc", items=UNIT)
    await add(kept, "x", "x", items=UNIT)
    assert await present(kept, "a", "ab", "abc", "x") == ["a", "ab", "x"]
    assert await history(kept, "ab") == UNIT * 2


async def test_what_is_too_large_evicts_nothing(kept):
    await add_turns(kept, "abc", items=UNIT, running=True)
    assert not await add(kept, "long", "abcd", items=UNIT)
    assert not await add(kept, "wide", "x", items=UNIT * 4)
    assert not await add(kept, "large", "x", record=b"x" * (THREE_UNITS - 1))
    assert not await kept.responses.finish(SCOPE, "a", UNIT * 4)
    assert await present(kept, "a", "ab", "abc", "long", "wide", "large") == ["ab", "abc"]
    assert await known(kept, "abcd", "x") == []


async def test_erasing_a_session_erases_its_responses_and_voids_its_running_requests(kept, monkeypatch):
    if isinstance(kept, RedisStore):
        monkeypatch.setitem(kept._common, "slice", 2)
    await add_turns(kept, "abcde", session="s", running=True)
    await add(kept, "x", "x", session="other")
    assert (await kept.session(SCOPE, "s")).usage["requests"] == 0
    assert await kept.erase(SCOPE, "s")
    assert not await kept.responses.finish(SCOPE, "a", b"late")
    assert not await add(kept, "late", "l", session="s", age=60)
    assert await present(kept, "a", "abcde", "late", "x") == await known(kept, "a", "abcde", "l", "x") == ["x"]
    assert not await kept.session(SCOPE, "s")
    assert await add(kept, "afresh", "a", session="s", age=-60)


async def test_the_first_offer_is_the_secret(kept):
    assert [await kept.shared_secret(offer) for offer in (b"\xff\0first", b"second")] == [b"\xff\0first"] * 2


async def test_a_long_history_is_read_in_pages(remote, monkeypatch):
    monkeypatch.setattr("state.redis.responses._PAGE_BYTES", 2)
    await add_turns(remote, "abcde")
    assert await history(remote, "abcde") == b"abcde"


async def test_a_chain_may_be_longer_than_one_command_takes(remote, redis):
    names = [f"{n:x}" for n in range(9000)]
    with redis.client.pipeline(transaction=False) as fill:
        parents = {f"segment:{name}": parent for name, parent in zip(names, ["", *names], strict=False)}
        fill.hset(redis_key("needs:segment"), mapping=parents)
        script = "for n = 0, 8999 do redis.call('HSET', ARGV[1] .. string.format('%x', n), 'items', 'x') end"
        fill.eval(script, 0, redis_key("segment:")).execute()
    assert await remote.responses.add(SCOPE, NewResponse("r", b"", Segment("last", names[-1], b"y"), False, None, 0))
    assert redis.client.zrange(redis_key("expiry:segment"), 0, -1) == [b"last", *map(str.encode, reversed(names))]


async def test_every_key_expires_and_reading_renews_the_whole_history(remote, redis):
    await add_turns(remote, "abc", session="s")
    await remote.shared_secret(b"secret")
    for key in redis.client.keys("*"):
        assert redis.client.ttl(key) > 0
        redis.client.expire(key, 100)
    await remote.responses.get(SCOPE, "ab")
    await remote.shared_secret(b"other")
    assert redis.client.ttl("thinkproxy:v1:secret") > 29 * 86_400
    old = {key.decode().partition("}:")[2] for key in redis.client.keys("*}:*") if redis.client.ttl(key) <= 100}
    assert {name for name in old if "session" not in name} == {"response:a", "response:abc", "segment:abc"}
    for key in ("thinkproxy:v1:secret", redis_key("response:a"), redis_key("segment:a")):
        assert redis.client.hget(key, "v") == b"1"


async def test_an_expired_response_gives_up_its_segments_in_redis(remote, redis):
    await add_turns(remote, "ab", session="s")
    await remote.responses.delete(SCOPE, "a")
    redis.client.delete(redis_key("response:ab"))
    redis.client.zadd(redis_key("expiry:response"), {"ab": 1})
    await add(remote, "x", "x")
    assert await known(remote, "a", "ab") == []
    await remote.responses.delete(SCOPE, "x")
    left = {key.decode().partition("}:")[2] for key in redis.client.keys("*}:*") if b"session" not in key}
    assert left == {"sizes:response", "sizes:segment"}
    assert [redis.client.hgetall(redis_key(name)) for name in left] == [{b"total": b"0"}] * 2


async def test_local_responses_expire_unless_they_are_read(monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr("state.local.shelf.time", clock := Clock())
    store = LocalStore(Limits(ttl=10), 1 << 30)
    await add_turns(store, "abc")
    clock.now = 6
    await store.responses.get(SCOPE, "ab")
    clock.now = 12
    assert await present(store, "a", "abc") == [] and await known(store, "a", "ab", "abc") == ["a", "ab"]
    assert await add(store, "again", "abc") and await history(store, "again") == b"abc"


async def test_the_local_limit_on_all_records_leaves_no_broken_history():
    store = LocalStore(Limits(), total_bytes=THREE_UNITS)
    await add_turns(store, "abc", items=UNIT)
    assert not await add(store, "abcd", "abcd", items=UNIT)
    assert await known(store, "abcd") == []
    assert await add(store, "x", "x", items=UNIT * 3)
    assert await known(store, "a", "x") == await present(store, "a", "x") == ["x"]


@pytest.mark.parametrize("wrong_type", [False, True])
async def test_a_broken_chain_is_replaced(remote, redis, wrong_type):
    await add_turns(remote, "abc")
    redis.client.delete(redis_key("segment:a"))
    if wrong_type:
        redis.client.rpush(redis_key("segment:a"), "junk")
    assert await remote.responses.longest_known(SCOPE, ["a", "ab", "abc"]) == -1
    assert await history(remote, "abc") is None and await present(remote, "abc") == ["abc"]
    assert not await add(remote, "abcd", "abcd")
    assert await remote.responses.add(SCOPE, NewResponse("whole", b"", Segment("ab", None, b"AB"), False, None, 0))
    for name in ("whole", "ab"):
        await remote.responses.delete(SCOPE, name)
    assert await history(remote, "abc") == b"ABc"


@pytest.mark.parametrize(
    "damaged",
    ["response:a", "segment:a", "session:s", "needs:segment", "users:segment", "sizes:segment", "expiry:response"],
)
async def test_a_key_of_the_wrong_type_is_no_outage(remote, redis, damaged):
    await add_turns(remote, "ab", session="s")
    redis.client.set(redis_key(damaged), "junk")
    assert await history(remote, "a") in (None, b"a")
    assert await add(remote, "new", "a", session="s") and await history(remote, "new") == b"a"
    assert await remote.erase(SCOPE, "s")
    assert await present(remote, "a", "ab", "new") == [] and remote.available


async def test_a_cycle_counts_as_a_broken_chain(remote, redis):
    await add_turns(remote, "ab")
    redis.client.hset(redis_key("needs:segment"), "segment:a", "ab")
    assert await history(remote, "ab") is None
    assert await remote.responses.delete(SCOPE, "ab")


async def test_a_damaged_secret_is_replaced(remote, redis):
    redis.client.rpush("thinkproxy:v1:secret", "junk")
    assert await remote.shared_secret(b"new") == b"new"


async def test_a_finish_that_the_connection_sends_twice_succeeds(remote, monkeypatch):
    await add(remote, "r", "a", running=True)
    monkeypatch.setattr("state.redis.responses.secrets.token_hex", lambda _: "one call")
    assert [await remote.responses.finish(SCOPE, "r", b"done") for _ in range(2)] == [True, True]


@pytest.mark.parametrize("operation", ["longest_known", "add", "finish", "get", "delete", "shared_secret"])
async def test_the_absent_store_refuses(operation):
    with pytest.raises(Unavailable):
        await getattr(AbsentStore().responses, operation)()
