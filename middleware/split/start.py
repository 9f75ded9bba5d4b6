"""Finds the state in which a prompt leaves the model. Markers in earlier messages count for nothing."""

from collections.abc import Sequence
from itertools import pairwise

from middleware.formats.table import MarkerTable, Reading
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText

_MAX_LEAD_IN = 64  # tokens that a template may write for the model after the cue
_TAIL = 24


def starting_state(
    table: MarkerTable,
    prompt: Sequence[int],
    cue: Sequence[int],
    token_text: TokenText,
    *,
    continued: bool = False,
    after_tool: bool = False,
    tools: bool = True,
) -> Splitter:
    """`cue` is the run of ids with which the template hands the turn to the model."""
    splitter = Splitter.new(table, reading=Reading(tools=tools))
    if table.format is None:
        return splitter
    turn = after_cue(cue, prompt, len(prompt) if continued else _MAX_LEAD_IN)
    # Some templates give no new cue after a tool's result. The last one then begins an earlier turn.
    if turn is not None and (continued or not after_tool):
        _read(splitter, turn, token_text)
    elif continued:
        last = next((n for n in reversed(range(len(prompt))) if prompt[n] in table.by_id), len(prompt))
        _read(splitter, prompt[last:], token_text)
    else:
        splitter.push(_final_marker(table, token_text.of(prompt[-_TAIL:])[0]), 0, [])
    return splitter.for_output()


def continue_with(start: Splitter, text: str) -> Splitter:
    """The state after `text`, which the engine appends to the prompt, tags becoming real tokens."""
    splitter = start.copy()
    splitter.push(splitter.table.mark(text), 0, [])
    return splitter.for_output()


def _read(splitter: Splitter, turn: Sequence[int], token_text: TokenText) -> None:
    """Like `replay.follow`, but whitespace matters here and the count does not."""
    atoms = splitter.table.by_id
    edges = [-1, *(n for n, token in enumerate(turn) if token in atoms), len(turn)]
    runs = token_text.of(*(turn[start + 1 : end] for start, end in pairwise(edges)))
    for text, end in zip(runs, edges[1:], strict=True):
        splitter.push(text + (atoms[turn[end]].symbol if end < len(turn) else ""), 0, [])


def after_cue(cue: Sequence[int], prompt: Sequence[int], reach: int) -> Sequence[int] | None:
    if cue:
        for end in range(len(prompt), max(len(prompt) - reach, len(cue)) - 1, -1):
            if prompt[end - 1] == cue[-1] and list(prompt[end - len(cue) : end]) == list(cue):
                return prompt[end:]
    return None


def _final_marker(table: MarkerTable, tail: str) -> str:
    assert table.format is not None
    format = table.format
    for marker in sorted(format.start + format.end + format.answer_start, key=len, reverse=True):
        if tail.rstrip().endswith(marker.rstrip()):
            return table.mark(marker)
    return ""
