"""Packed values give the same JSON as parsed ones, and versions of a conversation share their pieces."""

import orjson
from hypothesis import given
from hypothesis import strategies as st

from middleware.packed import PIECE, Packer, Recent, to_json, to_pieces

TEXTS = st.builds(lambda text, times: text * times, st.text('a"\\\0\né🎉', max_size=4), st.sampled_from([1, 99, PIECE]))
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"\0', max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES)
def test_a_packed_value_is_the_same_json(value):
    later = []
    packed = Packer(Recent(later.append)).pack(value)
    later.pop()()
    assert packed.value == value
    expected = orjson.dumps({"a": value, "b": [value]})
    body = to_pieces({"a": packed, "b": [packed]})
    assert b"".join(body.blocks()) == to_json({"a": packed, "b": [packed]}) == expected
    assert body.size == len(expected)


def test_versions_of_many_short_messages_share_most_of_their_pieces():
    messages = [{"role": "user", "content": f"This is message number {at}."} for at in range(20_000)]
    packer = Packer(Recent(lambda _: None))
    size = packer.pack(messages).size
    packer.pack([{"role": "system", "content": "Be brief."}, *messages])
    assert packer.size < 1.1 * size


def test_only_one_request_is_parsed_at_a_time():
    recent = Recent(lambda _: None)
    one, other = Packer(recent).pack([1]), Packer(recent).pack([2])
    assert (recent.get(one), recent.get(other)) == (None, [2])
    assert one.value is one.value
    assert recent.get(other) is None
