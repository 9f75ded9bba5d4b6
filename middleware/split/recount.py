"""Runs a splitter over ids that come without text, asking for the text only where it decides something.

This gives the exact count when the stream's own evidence was too coarse, and the state at a prompt's end.
"""

from collections.abc import Sequence

from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Channel, Span

_ORDINARY = "\0"  # stands for text that holds no marker
_FAN = 8  # tokens to spell, or parts to cut a run into, for each question to the engine


def follow(splitter: Splitter, ids: Sequence[int], token_text: TokenText, *, blank: bool = False) -> list[Span]:
    """Returns spans of tokens, without text. `blank` says that the last ordinary tokens are whitespace.

    May raise `NeedsText` midway, so give it a copy of any splitter that must survive that.
    """
    out: list[Span] = []
    atoms, start = splitter.table.by_id, 0
    for at in [n for n, token in enumerate(ids) if token in atoms]:
        symbol = atoms[ids[at]].symbol
        filler = None if _needs_blank_before(splitter, symbol) else _ORDINARY
        _ordinary(splitter, ids[start:at], token_text, out, filler)
        splitter.push(symbol, 1, out)
        start = at + 1
    _ordinary(splitter, ids[start:], token_text, out, filler="\n" if blank else _ORDINARY)
    return [span for span in out if span.tokens]


def recount(start: Splitter, ids: Sequence[int], end_of_turn: bool, token_text: TokenText) -> list[Span]:
    """The channel of every token of a finished choice."""
    splitter = start.copy()
    silent = int(end_of_turn and bool(ids) and ids[-1] not in splitter.table.by_id)
    spans = follow(splitter, ids[: len(ids) - silent], token_text)
    splitter.finish(spans)
    spans.append(Span(Channel.MARKUP if splitter.thinking else Channel.ANSWER, tokens=silent))
    return spans


def needs_text(splitter: Splitter) -> bool:
    """Returns whether `follow` may have to ask for the text of ids that hold no atom."""
    return bool(splitter.held) or splitter.state.channel is Channel.MARKUP or splitter.state.scans_text


def _needs_blank_before(splitter: Splitter, symbol: str) -> bool:
    """Returns whether an atom means something else after whitespace than after other text."""
    state = splitter.state
    if splitter.held or state.scans_text:
        return True  # the run may itself hold a marker, and lead to any state
    later = splitter.states[state.otherwise or state.name].moves
    return any(marker[0] == symbol and later.get(marker) != move for marker, move in state.moves.items())


def _ordinary(
    splitter: Splitter, run: Sequence[int], token_text: TokenText, out: list[Span], filler: str | None
) -> None:
    """`filler` stands for the run where only its being blank matters; with None, that is looked up."""
    at = 0
    while at < len(run):
        state, left = splitter.state, len(run) - at
        if splitter.held or state.channel is Channel.MARKUP:
            at += _read_each(splitter, run[at : at + _FAN], token_text, out)
        elif state.otherwise and filler is None and not state.scans_text:
            first = run[at : at + _FAN]
            blank = not token_text.of(first)[0].strip()
            splitter.push("\n" if blank else _ORDINARY, len(first), out)
            at += len(first)
        elif not state.scans_text:
            splitter.push(filler or _ORDINARY, left, out)
            return
        elif state.otherwise or left <= _FAN:
            at += _read_each(splitter, run[at : at + _FAN], token_text, out)
        else:
            _search(splitter, run[at:], token_text, out)
            return


def _read_each(splitter: Splitter, tokens: Sequence[int], token_text: TokenText, out: list[Span]) -> int:
    for text in token_text.of(*([token] for token in tokens)):
        splitter.push(text, 1, out)
    return len(tokens)


def _search(splitter: Splitter, run: Sequence[int], token_text: TokenText, out: list[Span]) -> None:
    """Narrows a long run down to the tokens around its markers."""
    size = -(-len(run) // _FAN)
    parts = [run[at : at + size] for at in range(0, len(run), size)]
    for part, text in zip(parts, token_text.of(*parts), strict=True):
        state = splitter.state
        unsettled = splitter.held or state.otherwise or state.channel is Channel.MARKUP
        if unsettled or state.markers_or_partial.search(text):
            _ordinary(splitter, part, token_text, out, filler=None)
        else:
            splitter.push(text, len(part), out)
