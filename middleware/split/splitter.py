"""Defines the state machine that splits the output of every format.

A reader pushes *pieces* into it. A piece is some marked text (see `formats/table.py`) with the number of tokens that
made it. The splitter looks for the current state's markers, changes state at each, and appends spans to a list. Text
and tokens go into separate spans, since a piece's text may be placed before the channel of its tokens is known.

*Padding* is the newlines directly before or after a marker. It goes into spans of its own, which a client gets only
with `exact_text`.

The splitter holds back very little: the possible beginning of a marker, a count of newlines, and a bounded header.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter

from middleware.formats.table import MarkerTable, Move, Reading, State, StateName, is_symbol
from middleware.steps import Channel, Span

MAX_HEADER = 256  # a header that grows past this many characters is routed by what it holds so far
# Up to this many tokens without text may be whitespace. More are taken for a tool call that the engine holds back.
MAX_UNSEEN_BLANKS = 4


@dataclass(slots=True)
class Splitter:
    """Assigns the text and the tokens of one choice to channels, and counts the tokens of the thinking.

    No field's value is ever changed in place, so a shallow copy is a cheap checkpoint.
    """

    table: MarkerTable
    state: State
    reading: Reading
    after_marker: bool = False  # only newlines have come since the last marker, so further ones are padding too
    newlines: int = 0  # trailing newlines that are held back, since they are padding if a marker comes next
    opener: int = 0  # which of the format's pairs of markers is in use
    header: str = ""  # in a routed format, the marked text of the header that is being read
    held: str = ""  # text that may be the beginning of a marker
    held_tokens: tuple[tuple[int, int], ...] = ()  # for each uncounted piece, its end in `held` and its tokens
    textless: int = 0  # tokens that wait for their text, as the first bytes of a character do
    thinking_tokens: int = 0
    exact: bool = True  # false if the count needs a recount, as when a piece of several tokens is only partly thinking
    irregular: bool = False  # true once it has made a move that an engine's own parser might not make
    shown: dict[int, str] = field(default_factory=dict)  # the text for each symbol, used where it is not a marker

    @classmethod
    def new(cls, table: MarkerTable, state: StateName | None = None, reading: Reading | None = None) -> "Splitter":
        """Returns a splitter in `state`, or by default in the state in which the format's output begins."""
        reading = reading or Reading()
        return cls(table, table.states(reading)[state or table.initial], reading, shown=table.names)

    @property
    def states(self) -> Mapping[StateName, State]:
        return self.table.states(self.reading)

    @property
    def thinking(self) -> bool:
        return self.state.channel is Channel.THINKING

    @property
    def undecided(self) -> bool:
        """Whether neither the thinking nor an answer is under way."""
        return self.state.name in (StateName.START, StateName.CLOSED, StateName.WRAPPING, StateName.HEADER)

    @property
    def may_begin_thinking(self) -> bool:
        """Whether the model has yet to show if it will think."""
        return self.state.name in (StateName.START, StateName.HEADER)

    @property
    def at_rest(self) -> bool:
        """Whether the splitter is in the middle of the thinking, the answer or a call, and holds nothing back."""
        waiting = self.held or self.textless or self.newlines or self.after_marker or self.state.otherwise
        return not waiting and self.state.channel is not Channel.MARKUP

    def copy(self) -> "Splitter":
        return Splitter(*_FIELDS_OF(self))

    def on(self, table: MarkerTable) -> "Splitter":
        """Returns a copy in the same state that runs on `table`, which is another compilation of the same format."""
        if table is self.table:
            return self.copy()
        header = table.mark(self.header.translate(self.table.names))
        state = table.states(self.reading)[self.state.name]
        return replace(self, table=table, state=state, header=header, shown=table.names)

    def with_reading(self, reading: Reading) -> "Splitter":
        """Returns a copy that is in the same state, and reads what follows in another way."""
        twin = self.copy()
        twin.reading, twin.state = reading, self.table.states(reading)[self.state.name]
        return twin

    def handover(self, *, tools: bool = False) -> str:
        """Returns the marked text that the proxy writes to end the thinking. With `tools`, a call may follow it."""
        format = self.table.format
        assert format is not None
        closers = self.table.in_use(format.end)
        written = (tools and format.tool_handover) or format.handover
        return self.table.mark(written or closers[min(self.opener, len(closers) - 1)])

    def expect_second_closer(self) -> None:
        """Notes that the proxy wrote the closer that was just read, so the model may still write its own."""
        if self.state.name in (StateName.CLOSED, StateName.WRAPPING, StateName.ANSWER) and StateName.CUT in self.states:
            self.state = self.states[StateName.CUT]

    def move_to(self, state: StateName) -> None:
        """Enters a state with no marker, and drops any header that was being read."""
        self.state, self.header = self.states[state], ""

    def correct_count(self, thinking_tokens: int, *, exact: bool) -> None:
        """Replaces the count of thinking tokens. If the new one is `exact`, no recount is needed any more."""
        self.thinking_tokens = thinking_tokens
        self.exact |= exact

    def for_output(self) -> "Splitter":
        """Returns a fresh splitter for what the model writes next, once this one has read the end of the prompt."""
        self._scan([], final=True)
        if self.state.channel is Channel.MARKUP and self._read_header()[1]:
            self._route("", [])  # these words are the prompt's, as in a continued message, so their spans are dropped
        state = self.state
        if state.name is StateName.THINKING and self.after_marker:
            state = self.states.get(StateName.OPENED, state)
        return Splitter(
            self.table,
            state,
            self.reading,
            self.after_marker,
            opener=self.opener,
            header=self.header,
            shown=self.shown,
        )

    def push(self, text: str, tokens: int, out: list[Span]) -> None:
        """Reads one piece of marked text, and appends to `out` the spans that are now certain.

        Tokens that come without text wait, and are counted with the next text. If that begins with an atom, they cannot
        be part of it, so they are counted before it. Plain text that cannot begin a marker skips the scan.
        """
        if not text:
            self.textless += tokens
            return
        if self.textless and is_symbol(text[0]):
            if self.textless > MAX_UNSEEN_BLANKS:
                self._begin_answer()
            self._place_textless(out)
        tokens += self.textless
        self.textless = 0
        state = self.state
        if self.held or state.otherwise or state.channel is Channel.MARKUP or state.alert.search(text):
            self.held += text
            self.held_tokens += ((len(self.held), tokens),)
            self._scan(out, final=False)
        else:
            self._text(text, out)
            self._count(state.channel, tokens, out)

    def tool_call(self, out: list[Span]) -> None:
        """Moves on to the answer, because the engine's tool parser has begun a call and kept back its opener."""
        self._scan(out, final=True)
        if self.thinking:
            self.exact = False
            self._move("", Move(StateName.ANSWER), out)
        self._begin_answer()
        self._release_newlines(out)

    def finish(self, out: list[Span], *, cut: bool = False) -> None:
        """Releases all that is held back, at the end of the output. `cut` says that a token limit ended it."""
        self._place_textless(out)
        self._scan(out, final=True)
        if self.state.channel is Channel.MARKUP:
            self._end_broken_header(out, cut=cut)
        self._release_newlines(out)

    def _begin_answer(self) -> None:
        """Leaves a state that waits for the answer's first text, when the engine has kept that text to itself."""
        if self.state.otherwise and not self.thinking and self.state.name is not StateName.START:
            self.state = self.states[self.state.otherwise]

    def _scan(self, out: list[Span], *, final: bool) -> None:
        """Places the held text, making the move of each marker in it, and then counts the pieces that are done.

        An ending that may be the beginning of a marker stays held, unless `final` says that nothing will complete it.
        """
        text, at = self.held, 0
        parts: list[tuple[int, Channel]] = []  # where each stretch of `text` ends, and its channel
        while at < len(text):
            state = self.state
            found = (state.markers if final else state.markers_or_partial).search(text, at)
            end = found.start() if found else len(text)
            if state.otherwise and text[at:end].strip():
                self.state = self.states[state.otherwise]
                continue
            if state.channel is Channel.MARKUP:
                room = max(MAX_HEADER - len(self.header), 0)
                self.header += text[at : min(end, at + room)]
                if end - at > room:
                    at += room
                    parts.append((at, Channel.MARKUP))
                    self._route("", out)
                    # The limit is in characters, so only a recount puts it at the same token in every batching.
                    self.exact &= not self.thinking
                    continue
            elif end > at:
                self._text(self._unmarked(text[at:end]), out)
            if end > at:
                parts.append((end, state.channel))
            at = end
            if found is None or found.lastgroup == "partial":
                break
            move = state.moves[found.group()]
            self._move(found.group(), move, out)
            at = found.end()
            # A marker that is a whole header has led into its message already, but it is not that message's text.
            is_text = move.keep and move.target is not StateName.HEADER
            parts.append((at, self.state.channel if is_text else Channel.MARKUP))
        self.held = text[at:]
        self._count_pieces(parts, at, out)

    def _move(self, marker: str, move: Move, out: list[Span]) -> None:
        """Changes state for a marker that was found, and drops or keeps the marker as `move` says."""
        if move.target is None:
            self._route(marker, out)
            return
        if self.state.channel is Channel.MARKUP:
            # A marker such as <|channel|> can begin a header, but mostly stands inside one.
            if move.keep and not self._read_header()[1] and (self.header.strip() == "" or not self._restarts(marker)):
                self.header += marker
                return
            self._end_broken_header(out, cut=False)
        if move.keep and self.state.channel is self.states[move.target].channel:
            self._release_newlines(out)  # the marker is only more text
        self._pad(self.newlines, out)
        self.newlines = 0
        self.irregular |= move.irregular
        self.state = self.states[move.target]
        self.after_marker = not move.keep
        if self.thinking:
            self.opener = move.pair
        if move.keep and self.state.channel is Channel.MARKUP:
            self._begin_header(marker, out)
        elif move.keep:
            self._text(self._unmarked(marker), out)

    def _unmarked(self, text: str) -> str:
        """Returns marked text as the current channel shows it. The answer keeps the call parser's symbols."""
        kept = self.table.call_symbols
        return text.translate(self.shown | kept if kept and self.state.channel is Channel.ANSWER else self.shown)

    def _restarts(self, marker: str) -> bool:
        """Whether `marker` begins a new header even inside one. Only the format's first `message_start` does."""
        assert self.table.format is not None
        return marker.translate(self.table.names) == self.table.format.message_start[0]

    def _begin_header(self, marker: str, out: list[Span]) -> None:
        """Starts a header with `marker`. If the marker is a whole header, its message is entered at once."""
        self.header = marker
        for end, move in self.state.moves.items():
            if move.target is None and marker.endswith(end):
                self.header = marker.removesuffix(end)
                self._route(end, out)
                return

    def _route(self, header_end: str, out: list[Span]) -> None:
        """Enters the message that the header describes. Any stray words in the header begin that message's text.

        `header_end` is the marker that ended the header, or "" if it ended without one.
        """
        format = self.table.format
        assert format is not None
        header, stray = self._read_header()
        if header_end and len(stray.split()) == 1:
            stray = ""  # a single word is taken for a channel or a content type that the format does not list
        header += header_end.translate(self.table.names)
        self.header, self.after_marker, self.state = "", True, self.states[StateName.ANSWER]
        for route in format.routes:
            if found := route.match.search(header):
                self.state = self.states[StateName(route.to)]
                if route.to == "tool":
                    if header_end and stray:  # stray words go to the answer, since they would spoil the arguments
                        out.append(Span(Channel.ANSWER, stray))
                        stray = ""
                    out.append(Span(Channel.TOOL, tool=found["name"]))
                break
        self._text(stray, out)

    def _read_header(self) -> tuple[str, str]:
        """Returns the well-formed beginning of the header, and the stray words that follow it, both as plain text."""
        assert self.table.format is not None
        text = self.header.translate(self.table.names)
        found = self.table.format.header.match(text)
        end = found.end() if found else 0
        return text[:end], self.table.atom_texts.sub("", text[end:]).lstrip()

    def _end_broken_header(self, out: list[Span], *, cut: bool) -> None:
        """Ends a header that lacks its end marker. It is still routed if it holds text or names a tool."""
        assert self.table.format is not None
        header, stray = self._read_header()
        calls = any(route.to == "tool" and route.match.search(header) for route in self.table.format.routes)
        # A token limit that falls inside a header leaves part of a header word, which is no answer.
        if len(stray.split()) > 1 or ((stray or calls) and not cut):
            self._route("", out)
        self.header = ""

    def _text(self, text: str, out: list[Span]) -> None:
        """Appends text to the current channel. Newlines after a marker become padding, and trailing ones are held."""
        if self.after_marker:
            rest = text.lstrip("\n")
            self._pad(len(text) - len(rest), out)
            text, self.after_marker = rest, not rest
        body = text.rstrip("\n") if self.state.moves else text
        if body:
            out.append(Span(self.state.channel, "\n" * self.newlines + body))
            self.newlines = 0
        self.newlines += len(text) - len(body)

    def _pad(self, newlines: int, out: list[Span]) -> None:
        if newlines:
            out.append(Span(self.state.channel, "\n" * newlines, padding=True))

    def _release_newlines(self, out: list[Span]) -> None:
        """Appends the held newlines as ordinary text, since no marker has made them padding."""
        if self.newlines:
            out.append(Span(self.state.channel, "\n" * self.newlines))
            self.newlines = 0

    def _place_textless(self, out: list[Span]) -> None:
        """Stops waiting for the text of tokens. They join the last held piece, or else count in the current channel."""
        if self.held_tokens:
            end, tokens = self.held_tokens[-1]
            self.held_tokens = (*self.held_tokens[:-1], (end, tokens + self.textless))
        else:
            self._count(self.state.channel, self.textless, out)
        self.textless = 0

    def _count_pieces(self, parts: list[tuple[int, Channel]], done: int, out: list[Span]) -> None:
        """Counts the tokens of each held piece whose text lies within the `done` characters that have been placed.

        `parts` gives the channels of those characters. If a piece of several tokens is only partly thinking, nothing
        shows how its tokens divide, so the count is estimated and `exact` is cleared.
        """
        start, waiting = 0, []
        for end, tokens in self.held_tokens:
            channels, part_start, others = set(), 0, 0
            for part_end, channel in parts:
                if max(start, part_start) < min(end, part_end):
                    channels.add(channel)
                    others += channel is not Channel.THINKING
                part_start = part_end
            # A piece that is all marker counts as mixed too, since its last tokens may begin a character.
            mixed = len(channels) > 1 or end > done or (Channel.MARKUP in channels and self.table.recountable)
            if tokens > 1 and channels and mixed and (Channel.THINKING in channels or self.thinking):
                self.exact = False
            if tokens > 1 and Channel.THINKING in channels and self.table.by_id:
                self.thinking_tokens -= min(others, tokens - 1)  # with atoms, each other part has at least one token
            if end <= done:
                self._count(_channel_of(channels, tokens), tokens, out)
            elif tokens > 1 and Channel.THINKING in channels:
                self._count(Channel.THINKING, tokens, out)  # most of it is thinking, whatever its end becomes
            else:
                waiting.append((end - done, tokens))
            start = end
        self.held_tokens = tuple(waiting)

    def _count(self, channel: Channel, tokens: int, out: list[Span]) -> None:
        if tokens:
            out.append(Span(channel, tokens=tokens))
            if channel is Channel.THINKING:
                self.thinking_tokens += tokens


def _channel_of(channels: set[Channel], tokens: int) -> Channel:
    """Returns the one channel in which to count a piece whose text went to `channels`."""
    if Channel.THINKING in channels:
        # A single token that overlaps a marker is part of that marker. Several tokens count as thinking, which is
        # the safer mistake, since the thinking may have to be hidden.
        return Channel.THINKING if len(channels) == 1 or tokens > 1 else Channel.MARKUP
    return next((channel for channel in (Channel.ANSWER, Channel.TOOL) if channel in channels), Channel.MARKUP)


_FIELDS_OF = attrgetter(*(each.name for each in fields(Splitter)))  # this copies much faster than `replace` does
