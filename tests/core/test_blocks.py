"""Blocks: one is open at a time, whatever order an engine's tool parser sends its pieces in."""

from middleware.apis.common.blocks import Action, Blocks
from tests.core.block_support import Writer
from tests.core.support import seeded

ARGUMENTS = ["", "{}", '{"path": "a}b"}', '{"a": {"b": 1}, "c": 2}', '{"cut": ']


class Reader:
    """Keeps each block as a client would have it: its name when it opened, and its text."""

    def __init__(self, keep_blank=False):
        self.blocks, self.seen, self.open = Blocks(keep_blank=keep_blank), [], False

    def read(self, events):
        for action, block, text, _ in (change for event in events for change in self.blocks.take(event)):
            assert self.open == (action is not Action.OPEN)
            self.open = action is not Action.CLOSE
            if action is Action.OPEN:
                self.seen.append([block.part.tool or block.part.kind.value, ""])
            self.seen[-1][1] += text
            assert block.index == len(self.seen) - 1
        return self.seen


def in_pieces(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, 3)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def any_fragments(rng, name, arguments):
    """Returns a call's pieces. Its name comes in pieces before its arguments, or whole at any time."""
    fragments = [("", piece) for piece in in_pieces(rng, arguments)]
    if rng.random() < 0.5:
        return [(piece, "") for piece in in_pieces(rng, name)] + fragments
    fragments.insert(rng.randint(0, len(fragments)), (name, ""))
    return fragments


def test_interleaved_calls_come_out_whole_and_in_order():
    for rng in seeded(300):
        writer, reader = Writer(), Reader()
        texts = [["thinking", rng.choice(["", "\n", " Hm.\n"])], ["text", rng.choice(["", "\n\n", "\nSo. "])]]
        for write, (_, text) in zip((writer.think, writer.say), texts, strict=True):
            for piece in in_pieces(rng, text):
                reader.read(write(piece))
        calls = [[f"tool{index}", rng.choice(ARGUMENTS)] for index in range(rng.randint(0, 3))]
        unsent, begun = [any_fragments(rng, *call) for call in calls], 0
        while ready := [index for index, fragments in enumerate(unsent[: begun + 1]) if fragments]:
            index = rng.choice(ready)
            begun = max(begun, index + 1)
            reader.read(writer.call(index, *unsent[index].pop(0)))
            if rng.random() < 0.2:
                reader.read(writer.say("\n"))
        assert reader.read(writer.end()) == [each for each in texts if each[1].strip()] + calls
        assert not reader.open


def test_a_call_streams_as_soon_as_the_one_before_it_is_whole():
    writer, reader = Writer(), Reader()
    assert reader.read(writer.call(0, "read", '{"a": ') + writer.call(1, "write", "{")) == [["read", '{"a": ']]
    assert reader.read(writer.call(0, "", "1}")) == [["read", '{"a": 1}'], ["write", "{"]]


def test_blank_text_is_kept_only_if_the_exact_text_is_wanted():
    writer = Writer()
    events = writer.think("Hm.") + writer.say("\n\n") + writer.call(0, "read") + writer.end()
    assert Reader().read(events) == [["thinking", "Hm."], ["read", ""]]
    assert Reader(keep_blank=True).read(events) == [["thinking", "Hm."], ["text", "\n\n"], ["read", ""]]
