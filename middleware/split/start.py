"""Finds the state in which a prompt leaves the model, such as inside a block of thinking that the template opened.

Only the model's own turn, at the end of the prompt, is read. Markers in earlier messages count for nothing.
"""

from collections.abc import Sequence
from itertools import pairwise

from middleware.formats.table import MarkerTable, Reading
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText

_MAX_LEAD_IN = 64  # the most tokens that a template is expected to write for the model after the cue
_TAIL = 24  # how many of the prompt's last tokens are decoded to look for a marker, if there is no cue to go by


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
    """Returns a splitter that is ready for the output that follows `prompt`. It may raise `NeedsText`.

    `cue` is the run of ids with which the template hands the turn to the model. `continued` says that the prompt ends
    inside a message of the model's, and `after_tool` that it ends with a tool's result and no new cue.
    """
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
    """Returns a splitter for the output that follows `text`, which the engine appends to the prompt.

    The engine tokenizes that text, so every tag in it becomes the real token.
    """
    splitter = start.copy()
    splitter.push(splitter.table.mark(text), 0, [])
    return splitter.for_output()


def _read(splitter: Splitter, turn: Sequence[int], token_text: TokenText) -> None:
    """Pushes the model's turn of a prompt through the splitter.

    Unlike `recount.follow`, it decodes every ordinary token, since whitespace matters here and the count does not.
    """
    atoms = splitter.table.by_id
    edges = [-1, *(n for n, token in enumerate(turn) if token in atoms), len(turn)]
    runs = token_text.of(*(turn[start + 1 : end] for start, end in pairwise(edges)))
    for text, end in zip(runs, edges[1:], strict=True):
        splitter.push(text + (atoms[turn[end]].symbol if end < len(turn) else ""), 0, [])


def after_cue(cue: Sequence[int], prompt: Sequence[int], reach: int) -> Sequence[int] | None:
    """Returns the ids after the last `cue` in `prompt`, or None if no cue ends within `reach` ids of its end."""
    if cue:
        for end in range(len(prompt), max(len(prompt) - reach, len(cue)) - 1, -1):
            if prompt[end - 1] == cue[-1] and list(prompt[end - len(cue) : end]) == list(cue):
                return prompt[end:]
    return None


def _final_marker(table: MarkerTable, tail: str) -> str:
    """Returns the marker with which `tail` ends, apart from whitespace, as marked text. Returns "" if there is none."""
    assert table.format is not None
    format = table.format
    for marker in sorted(format.start + format.end + format.answer_start, key=len, reverse=True):
        if tail.rstrip().endswith(marker.rstrip()):
            return table.mark(marker)
    return ""
