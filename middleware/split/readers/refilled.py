"""Reads a stream with ids whose text may have passed through an engine's tool parser."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from middleware.split.readers.base import StreamTraits
from middleware.split.readers.decoding import DecodingReader, unshown_text
from middleware.split.readers.ids import IdReader
from middleware.split.splitter import MAX_UNSEEN_BLANKS, Splitter
from middleware.steps import Span, Step


class RefilledReader(IdReader):
    """Reads like `IdReader`, but restores from the ids any text that a tool parser lost or changed around a marker.

    Some parsers swallow all that follows a tool opener, even in a request with no tools. Others drop the thinking that
    shares a step with a tool opener, or write an opener of their own before a closer that has none.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray) -> None:
        super().__init__(splitter, traits, said)
        self._refills = not (traits.lagging or splitter.reading.legacy)
        self._decoder: DecodingReader | None = None  # once it is set, it reads the rest of the stream

    @property
    def unplaced(self) -> int:
        return self._decoder.unplaced if self._decoder else super().unplaced

    def at_rest(self) -> Splitter | None:
        return None if self._decoder else super().at_rest()

    def only_counts(self) -> bool:
        return not self._decoder and super().only_counts()

    def copy(self) -> Self:
        twin = super().copy()
        if self._decoder:
            twin._decoder = self._decoder.copy()
            twin.splitter, twin.said = twin._decoder.splitter, twin._decoder.said
        return twin

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        return self._decoder.detach(origin, ids) if self._decoder else super().detach(origin, ids)

    def read(self, step: Step) -> list[Span]:
        if self._decoder:
            return self._decoder.read(step)
        atoms = self.splitter.table.by_id.keys()
        if not self._refills or (atoms.isdisjoint(step.ids or ()) and not self._ids):
            return super().read(step)
        if self.splitter.reading.tools:
            return super().read(self._with_lost_thinking(step))
        ids = [*self._ids, *(step.ids or ())]
        if not (self._is_swallowed(ids, step) or self._has_invented_tag(ids, step)):
            return super().read(step)
        decoder = DecodingReader(self.splitter, self._traits, self.said, self._run, self.text(self._run_start))
        spans = decoder.read(replace(step, ids=ids))
        self._decoder = decoder
        return spans

    def _first_opener(self, ids: Sequence[int]) -> int | None:
        """Returns the index of the first id that belongs to a tool opener, if there is one."""
        return next((at for at, token in enumerate(ids) if token in self.splitter.table.tool_ids), None)

    def _is_swallowed(self, ids: list[int], step: Step) -> bool:
        """Whether the engine's parser has swallowed a tool opener and what follows it.

        It has if the opener has no text, and either the stream has ended or too many tokens have followed for their
        text to be merely late.
        """
        if (at := self._first_opener(ids)) is None:
            return False
        unprinted = self.splitter.table.by_id[ids[at]].text not in self._text + step.text
        return unprinted and bool(step.finish or len(ids) - at > MAX_UNSEEN_BLANKS)

    def _has_invented_tag(self, ids: list[int], step: Step) -> bool:
        """Whether the step's text begins with a tag that the model did not write, either as an atom or spelled."""
        table = self.splitter.table
        tag = table.atom_texts.match(step.text)
        if tag is None or table.by_text[tag.group()].id in ids:
            return False
        return not self._traits.token_text.of(ids)[0].startswith(tag.group())

    def _with_lost_thinking(self, step: Step) -> Step:
        """Returns the step with its text restored, if a tool parser has dropped the thinking before a tool opener."""
        ids, table = step.ids or (), self.splitter.table
        at = self._first_opener(ids)
        if step.text or not at or self._ids or not self.thinking:
            return step
        if table.format is None or table.by_id[ids[at]].text not in table.format.tool_start:
            return step  # the opener begins with ordinary tokens, which must not become text
        return replace(
            step, text=unshown_text(self._run, self.text(self._run_start), ids[:at], self._traits.token_text)
        )
