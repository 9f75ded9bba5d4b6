"""Defines the base class of all readers, which is also the whole reader for `text` and `counts` evidence."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from mypy_extensions import mypyc_attr

from middleware.events import FinishReason
from middleware.formats.table import Atom, MarkerTable
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Channel, Evidence, Span, Step


@dataclass(slots=True)
class StreamTraits:
    """Holds what is known about an engine's stream before it begins."""

    evidence: Evidence
    token_text: TokenText
    has_ids: bool = False
    lagging: bool = False  # a token's text may come in a later step than its id
    unwanted: Collection[str] = ()  # atoms whose text is there only because we asked for special tokens
    printed: set[int] = field(default_factory=set)  # atoms seen to have text, in streams like this one
    vocabulary: str = ""  # a fingerprint of the tokenizer that its ids belong to
    coarse: bool = False  # the proxy has asked for long steps, which it does only if the engine parses no calls


@mypyc_attr(serializable=True)  # without this, the compiled class cannot be copied
class Reader:
    """Reads a stream that has no ids, and takes each tag that arrives whole in one step for real.

    An atom's text always arrives in one step, so a tag that spans steps was spelled. That tells the two apart with
    `counts` evidence. With `text` evidence the marker table has no atoms, and every tag matches.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray) -> None:
        self.splitter = splitter
        self._traits = traits
        self.said = said  # the raw output as marked text in UTF-8, from which a leg can be continued without ids
        self._last_tokens = 0  # the size of the last step that had tokens
        for atom in splitter.table.by_id.values():
            if atom.text in traits.unwanted:
                self._show(atom, False)

    @property
    def thinking(self) -> bool:
        return self.splitter.thinking

    @property
    def unplaced(self) -> int:
        """Returns how many tokens have been read but have no channel yet."""
        return self.splitter.textless

    @property
    def counts_at_once(self) -> bool:
        """Whether a token gets its channel in its own step, even if that step has no text."""
        return False

    def at_rest(self) -> Splitter | None:
        """Returns the splitter that places text, if text with no marker in it would now go straight through.

        Reading such text then never raises `NeedsText`. The fast lane relies on that, since it cannot wait.
        """
        return self.splitter if self.splitter.at_rest and not self.unplaced else None

    def only_counts(self) -> bool:
        """Whether steps that have no text and no atom would now only be counted, and never raise `NeedsText`."""
        return not (self.splitter.held or self.thinking)

    def copy(self) -> Self:
        """Returns a reader in the same state, which can read ahead without changing this one."""
        twin = copy(self)
        twin.splitter, twin.said = self.splitter.copy(), self.said.copy()
        return twin

    def text(self, start: int = 0) -> str:
        """Returns the raw output as marked text, from byte `start` of `said` onwards."""
        return self.said[start:].decode(errors="surrogatepass")

    def said_in(self, table: MarkerTable) -> str:
        """Returns the raw output as marked text for `table`, which may have other atoms than this reader's table."""
        names = self.splitter.table.names
        return self.text() if names == table.names else table.mark(self.text().translate(names))

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        """Stops reading a stream that has ended early.

        Returns the splitter with which another reader can go on, and the spans of whatever was held back. `origin` is
        the choice's starting state and `ids` are all its ids, for a reader that has to work the state out from them.
        """
        return self.splitter, []

    def read(self, step: Step) -> list[Span]:
        """Reads one step and returns its spans. If it raises `NeedsText`, it has read none of the step."""
        out: list[Span] = []
        self._feed(step, out)
        if step.tool_calls:
            self.splitter.tool_call(out)
        if step.finish:
            self.splitter.finish(out, cut=step.finish is FinishReason.LENGTH)
            self._end_turn(step, out)
        return out

    def _feed(self, step: Step, out: list[Span]) -> None:
        """Pushes the step's text and tokens into the splitter, except for a final stop token that is no marker."""
        if step.tool_calls and not step.text:
            self.splitter.tool_call(out)  # this step's tokens are the call's
        self._push(self._marked(step), step.tokens - self._ends_with_stop_token(step), out)
        self._last_tokens = step.tokens or self._last_tokens

    def _marked(self, step: Step) -> str:
        """Returns the step's text as marked text."""
        return self.splitter.table.mark(step.text)

    def _push(self, text: str, tokens: int, out: list[Span]) -> None:
        self.said += text.encode(errors="surrogatepass")
        self.splitter.push(text, tokens, out)

    def _ends_with_stop_token(self, step: Step) -> bool:
        """Whether the step ends with a stop token that is no marker, and so belongs to neither side."""
        if step.ids:
            return step.end_of_turn and step.ids[-1] not in self.splitter.table.by_id
        return step.end_of_turn and step.tokens > 0 and self._traits.evidence is Evidence.COUNTS

    def _end_turn(self, step: Step, out: list[Span]) -> None:
        """Accounts for the stop token of a finished choice, which must not count as thinking."""
        if self._ends_with_stop_token(step):
            out.append(Span(Channel.MARKUP if self.thinking else Channel.ANSWER, tokens=1))
        elif step.end_of_turn and self.thinking and not step.ids and (self._traits.has_ids or self._last_tokens > 1):
            self.splitter.exact = False  # the stop token may have come in an earlier step, and been counted

    def _show(self, atom: Atom, shown: bool) -> None:
        """Sets whether the atom's text appears in the output in places where the atom is not a marker."""
        text = atom.text if shown else ""
        if self.splitter.shown[ord(atom.symbol)] != text:
            self.splitter.shown = {**self.splitter.shown, ord(atom.symbol): text}
