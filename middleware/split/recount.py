"""Runs a splitter over ids that come without text, and has the engine decode only those whose text decides something.

This gives the exact count where the stream's own evidence was too coarse. It also tracks the state of a stream that the
engine's own parser has split. A *run* here is a series of ordinary ids, with no atom among them.
"""

from collections.abc import Sequence

from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Channel, Span

_ORDINARY = "\0"  # is pushed in place of text that is not blank and holds no marker
_AT_ONCE = 8  # how many single tokens, or parts of a long run, the engine is asked to decode at once


def follow(splitter: Splitter, ids: Sequence[int], token_text: TokenText, *, blank: bool = False) -> list[Span]:
    """Advances the splitter over `ids`, and returns spans that give the channel of their tokens but no text.

    `blank` says that the ordinary tokens after the last atom are whitespace. This may raise `NeedsText` midway, so pass
    a copy of any splitter that must stay unchanged in that case.
    """
    out: list[Span] = []
    atoms, start = splitter.table.by_id, 0
    for at in [n for n, token in enumerate(ids) if token in atoms]:
        symbol = atoms[ids[at]].symbol
        filler = None if _needs_blank_before(splitter, symbol) else _ORDINARY
        _read_run(splitter, ids[start:at], token_text, out, filler)
        splitter.push(symbol, 1, out)
        start = at + 1
    _read_run(splitter, ids[start:], token_text, out, filler="\n" if blank else _ORDINARY)
    return [span for span in out if span.tokens]


def recount(start: Splitter, ids: Sequence[int], end_of_turn: bool, token_text: TokenText) -> list[Span]:
    """Returns spans that give the channel of every token of a finished choice. It may raise `NeedsText`.

    With `end_of_turn`, the last id is a stop token, which never counts as thinking.
    """
    splitter = start.copy()
    silent = int(end_of_turn and bool(ids) and ids[-1] not in splitter.table.by_id)
    spans = follow(splitter, ids[: len(ids) - silent], token_text)
    splitter.finish(spans)
    spans.append(Span(Channel.MARKUP if splitter.thinking else Channel.ANSWER, tokens=silent))
    return spans


def needs_text(splitter: Splitter) -> bool:
    """Whether `follow` may have to ask for the text of ids that hold no atom."""
    return bool(splitter.held) or splitter.state.channel is Channel.MARKUP or splitter.state.scans_text


def _needs_blank_before(splitter: Splitter, symbol: str) -> bool:
    """Whether the meaning of the atom `symbol` may depend on whether the run before it is only whitespace."""
    state = splitter.state
    if splitter.held or state.scans_text:
        return True  # the run may itself hold a marker, and lead to any state
    later = splitter.states[state.otherwise or state.name].moves
    return any(marker[0] == symbol and later.get(marker) != move for marker, move in state.moves.items())


def _read_run(
    splitter: Splitter, run: Sequence[int], token_text: TokenText, out: list[Span], filler: str | None
) -> None:
    """Pushes a run of ordinary ids through the splitter, and decodes as few of them as the state allows.

    Where it only matters whether the run is blank, `filler` is pushed in place of its text. If `filler` is None, the
    run is decoded to find that out.
    """
    at = 0
    while at < len(run):
        state, left = splitter.state, len(run) - at
        if splitter.held or state.channel is Channel.MARKUP:
            at += _read_each(splitter, run[at : at + _AT_ONCE], token_text, out)
        elif state.otherwise and filler is None and not state.scans_text:
            first = run[at : at + _AT_ONCE]
            blank = not token_text.of(first)[0].strip()
            splitter.push("\n" if blank else _ORDINARY, len(first), out)
            at += len(first)
        elif not state.scans_text:
            splitter.push(filler or _ORDINARY, left, out)
            return
        elif state.otherwise or left <= _AT_ONCE:
            at += _read_each(splitter, run[at : at + _AT_ONCE], token_text, out)
        else:
            _search_run(splitter, run[at:], token_text, out)
            return


def _read_each(splitter: Splitter, tokens: Sequence[int], token_text: TokenText, out: list[Span]) -> int:
    """Decodes and pushes the tokens one by one, and returns how many there were."""
    for text in token_text.of(*([token] for token in tokens)):
        splitter.push(text, 1, out)
    return len(tokens)


def _search_run(splitter: Splitter, run: Sequence[int], token_text: TokenText, out: list[Span]) -> None:
    """Reads a long run that may hold a marker made of ordinary text.

    The run is decoded in a few large parts. Only a part that may hold some of a marker is divided further.
    """
    size = -(-len(run) // _AT_ONCE)
    parts = [run[at : at + size] for at in range(0, len(run), size)]
    for part, text in zip(parts, token_text.of(*parts), strict=True):
        state = splitter.state
        unsettled = splitter.held or state.otherwise or state.channel is Channel.MARKUP
        if unsettled or state.markers_or_partial.search(text):
            _read_run(splitter, part, token_text, out, filler=None)
        else:
            splitter.push(text, len(part), out)
