"""Decides where to cut a choice's tokens, and what text the cut leaves to show.

None of these functions changes anything, and any of them may raise `NeedsText`.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from middleware.formats.table import MarkerTable, any_of
from middleware.output.choice import Choice
from middleware.output.gate import GateRules
from middleware.output.stops import Hit
from middleware.request.plan import Plan
from middleware.split.recount import recount
from middleware.split.token_text import BROKEN, TokenText, shown_length
from middleware.steps import Channel, Step
from middleware.types import Json

_MAX_CUTS = 6  # a model that keeps returning to its thinking is not given legs for ever
_CHARACTER = 4  # tokens, at most
_OVERLAP = 32
_SEARCHED = 16  # places to try for a cut, for each question to the engine
_STOPS = (".", "!", "?")
_FULL_ENDS = ("\n", "\u3002", "\uff01", "\uff1f")  # a newline, and the stops of Chinese and Japanese
_PUNCTUATION = re.compile(any_of(_STOPS + _FULL_ENDS))


class Place(NamedTuple):
    """Says where a cut falls."""

    keep: int  # how many ids to keep
    over: bool = False  # the thinking has passed its limit
    goes_on: bool = False  # the thinking has neither passed its limit nor ended: the stream's evidence was too coarse
    before_text: bool = False  # later thinking is given up, since it follows text that the choice may not have


def place(choice: Choice, ids: Sequence[int], table: MarkerTable, token_text: TokenText) -> Place:
    """Returns how many of `ids` to keep once the gate has closed: up to the limit, or else up to the answer."""
    gate, rules = choice.gate, choice.gate.rules
    spans = recount(choice.start.on(table), ids, False, token_text)
    channels = [span.channel for span in spans for _ in range(span.tokens)]
    text = _text_before_thinking(choice, ids, channels, token_text) if rules.awaits_call else None
    if text is not None:
        del channels[text + 1 :]
    thinking = [at for at, channel in enumerate(channels) if channel is Channel.THINKING]
    over = rules.limit is not None and len(thinking) > rules.limit
    goes_on = not over and channels[-1:] == [Channel.THINKING] and not gate.held[-1].finish
    if over:
        keep = _at_limit(choice, ids, thinking, rules, token_text)
    elif goes_on and rules.earliest_cut < (rules.limit or 0) and len(thinking) > max(rules.earliest_cut, 1):
        keep = thinking[max(rules.earliest_cut, 1)]  # the cut that may follow must still be able to back up
    else:
        keep = after_thinking = max(thinking[-1] + 1 if thinking else 0, choice.tokens)
        while keep < len(channels) and channels[keep] is Channel.MARKUP:
            keep += 1
        if channels[keep : keep + 1] == [Channel.TOOL]:
            keep = after_thinking
    return Place(max(whole_characters(ids, keep, token_text), choice.tokens), over, goes_on, text is not None)


def _text_before_thinking(
    choice: Choice, ids: Sequence[int], channels: list[Channel], token_text: TokenText
) -> int | None:
    """Returns the place of the first token of an answer that the gate holds, if more thinking follows it."""
    if choice.answered:
        return None
    last = max((at for at, channel in enumerate(channels) if channel is Channel.THINKING), default=0)
    places = (at for at in range(choice.tokens, last) if channels[at] is Channel.ANSWER)
    return next((at for at in places if token_text.of([ids[at]])[0].strip()), None)


def _at_limit(choice: Choice, ids: Sequence[int], thinking: list[int], rules: GateRules, token_text: TokenText) -> int:
    """Returns how many ids to keep of thinking that has passed its limit. `thinking` has the places of its tokens."""
    limit = rules.limit or 0
    shown = min(bisect_left(thinking, choice.tokens), limit)
    most = limit
    if rules.wrap_up and rules.wrap_up <= limit - shown:
        most -= rules.wrap_up
    elif 0 < rules.newlines < limit and not token_text.of([ids[thinking[limit - 1]]])[0].endswith("\n"):
        most = max(limit - rules.newlines, shown)
    if rules.leeway:
        least = max(limit - rules.wrap_up - rules.leeway, shown, 1)
        for end in range(most, least - 1, -_SEARCHED):
            ends = thinking[max(end - _SEARCHED + 1, least) : end + 1]
            if (found := _last_sentence_end(ids, ends, token_text)) is not None:
                return found
    return thinking[most]


def _last_sentence_end(ids: Sequence[int], places: list[int], token_text: TokenText) -> int | None:
    """Returns the last of `places` that follows the end of a line or sentence."""
    if not _PUNCTUATION.search(token_text.of(ids[max(places[0] - _CHARACTER, 0) : places[-1]])[0]):
        return None
    texts = token_text.of(*(run for at in places for run in (ids[max(at - _CHARACTER, 0) : at], ids[at : at + 1])))
    for at, before, after in reversed(list(zip(places, texts[::2], texts[1::2], strict=True))):
        # A full stop inside a number or a name ends nothing.
        if before.endswith(_FULL_ENDS) or (before.endswith(_STOPS) and after[:1].isspace()):
            return at
    return None


def whole_characters(ids: Sequence[int], keep: int, token_text: TokenText) -> int:
    """Returns `keep`, or a slightly smaller number if that many ids would end inside a character."""
    ends = range(keep, max(keep - _CHARACTER, -1), -1)
    texts = token_text.of(*(ids[max(end - _CHARACTER, 0) : end] for end in ends))
    return next((end for end, text in zip(ends, texts, strict=True) if not text.endswith(BROKEN)), keep)


def catch_up(
    choice: Choice, ids: Sequence[int], held: list[Step], table: MarkerTable, token_text: TokenText
) -> list[Step]:
    """Returns the steps that take the choice from what it has read to the end of `ids`.

    Text that the engine still owes for earlier tokens gets a step of its own. A reader expects a step's text to begin
    with its first token, and would otherwise put a marker in the wrong place.
    """
    read = min(choice.tokens, len(ids))
    window = range(max(read - _OVERLAP, 0), read)
    start = max((at + 1 for at in window if ids[at] in table.by_id), default=window.start)
    before, whole = token_text.of(ids[start:read], ids[start:])
    # The engine may have kept back the end of `before`: part of a character, what might begin a stop string, or
    # whitespace that its parser drops before a closer.
    shown = bytes(choice.reader.said[-_OVERLAP:]).decode(errors="ignore")
    before = before.rstrip(BROKEN) if whole[: len(before)] != before else before
    owed = whole[shown_length(before, shown) : len(before)]

    logprobs: list[Json | None] = []
    for step in held:
        entries = step.logprobs or []
        late = max(len(entries) - step.tokens, 0)
        logprobs[max(len(logprobs) - late, 0) :] = [*[None] * (step.tokens - len(entries)), *entries]
    kept = [entry for entry in logprobs[: len(ids) - read] if entry]
    rest = Step(text=whole[len(before) :], tokens=len(ids) - read, ids=ids[read:], logprobs=kept)
    return [Step(text=owed, ids=()), rest] if owed else [rest]


def past_stop(ids: Sequence[int], hit: Hit, token_text: TokenText) -> int:
    """Returns how many tokens at the end of `ids` came wholly after the stop string."""
    if hit.tokens < 2:
        return 0
    start = max(len(ids) - hit.tokens - len(hit.stop.encode()), 0)  # no token is shorter than a byte
    earlier, *texts = token_text.of(*(ids[start : len(ids) - dropped] for dropped in range(hit.tokens, -1, -1)))
    more = [text.count(hit.stop) > earlier.count(hit.stop) for text in texts]
    return hit.tokens - 1 - more.index(True) if True in more else 0


def before_unseen_call(choice: Choice, table: MarkerTable) -> int:
    """Returns how many ids come before a call of which the engine's tool parser has shown nothing, or else all."""
    openers = "".join(table.format.tool_start) if table.format else ""
    for at in range(max(len(choice.ids) - _OVERLAP, 0), len(choice.ids)):
        atom = table.by_id.get(choice.ids[at])
        if atom and atom.text in openers and atom.text not in choice.reader.text().translate(choice.table.names):
            return at
    return len(choice.ids)


def may_go_on(choice: Choice, plan: Plan) -> bool:
    """Whether a choice that has just been cut may have another leg."""
    return not plan.ends_at_cut and len(choice.causes) <= _MAX_CUTS
