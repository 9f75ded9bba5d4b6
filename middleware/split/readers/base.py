"""What all readers share, which is all that text and counts need."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from middleware.formats.table import Atom, MarkerTable
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Channel, Evidence, Span, Step


@dataclass(slots=True)
class StreamTraits:
    """What is known of an engine's stream before it begins."""

    evidence: Evidence
    token_text: TokenText
    has_ids: bool = False
    lagging: bool = False  # text may trail its ids
    unwanted: Collection[str] = ()  # atoms whose text is there only because we asked for special tokens
    printed: set[int] = field(default_factory=set)  # atoms seen to have text, in streams like this one
    vocabulary: str = ""  # a fingerprint of the tokenizer that its ids belong to


class Reader:
    """Reads `text` evidence, and `counts` evidence if the grammar has atoms.

    An atom's text arrives whole in one step, so a tag that spans steps was spelled.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray) -> None:
        self.splitter = splitter
        self._traits = traits
        self.said = said  # the raw output as marked text, from which it can be continued without ids
        self._last_tokens = 0
        for atom in splitter.table.by_id.values():
            if atom.text in traits.unwanted:
                self._show(atom, False)

    @property
    def thinking(self) -> bool:
        return self.splitter.thinking

    @property
    def unplaced(self) -> int:
        """Tokens that have been read, and that no channel has yet."""
        return self.splitter.textless

    def at_rest(self) -> Splitter | None:
        """Returns the splitter that places text, if text with no marker in it would now go straight through.

        Reading such text then never raises `NeedsText`. The fast lane relies on that, since it cannot wait.
        """
        return self.splitter if self.splitter.at_rest and not self.unplaced else None

    def copy(self) -> Self:
        twin = copy(self)
        twin.splitter, twin.said = self.splitter.copy(), self.said.copy()
        return twin

    def text(self, start: int = 0) -> str:
        return self.said[start:].decode(errors="surrogatepass")

    def said_in(self, table: MarkerTable) -> str:
        """The raw output, marked for a grammar that may have other atoms."""
        names = self.splitter.table.names
        return self.text() if names == table.names else table.mark(self.text().translate(names))

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        """The stream has ended early. Returns the splitter with which another can go on."""
        return self.splitter, []

    def read(self, step: Step) -> list[Span]:
        """Either reads the whole step, or raises `NeedsText` and has read none of it."""
        out: list[Span] = []
        self._feed(step, out)
        if step.tool_calls:
            self.splitter.tool_call(out)
        if step.finish:
            self.splitter.finish(out, cut=step.finish == "length")
            self._end_turn(step, out)
        return out

    def _feed(self, step: Step, out: list[Span]) -> None:
        if step.tool_calls and not step.text:
            self.splitter.tool_call(out)  # this step's tokens are the call's
        self._push(self._marked(step), step.tokens - self._silent_end(step), out)
        self._last_tokens = step.tokens or self._last_tokens

    def _marked(self, step: Step) -> str:
        return self.splitter.table.mark(step.text)

    def _push(self, text: str, tokens: int, out: list[Span]) -> None:
        self.said += text.encode(errors="surrogatepass")
        self.splitter.push(text, tokens, out)

    def _silent_end(self, step: Step) -> bool:
        """Whether the step ends with a stop token that is no marker, and so belongs to neither side."""
        if step.ids:
            return step.end_of_turn and step.ids[-1] not in self.splitter.table.by_id
        return step.end_of_turn and step.tokens > 0 and self._traits.evidence is Evidence.COUNTS

    def _end_turn(self, step: Step, out: list[Span]) -> None:
        if self._silent_end(step):
            out.append(Span(Channel.MARKUP if self.thinking else Channel.ANSWER, tokens=1))
        elif step.end_of_turn and self.thinking and not step.ids and (self._traits.has_ids or self._last_tokens > 1):
            self.splitter.exact = False  # the stop token may have come in an earlier step, and been counted

    def _show(self, atom: Atom, shown: bool) -> None:
        text = atom.text if shown else ""
        if self.splitter.shown[ord(atom.symbol)] != text:
            self.splitter.shown = {**self.splitter.shown, ord(atom.symbol): text}
