"""Where to cut a choice's tokens, and what text the cut leaves to show. Any of these may raise `Unspelled`."""

from collections.abc import Sequence

from middleware.choice import Choice
from middleware.events import Channel, Json, Step, logprob_entry
from middleware.gate import Rules
from middleware.grammar import Grammar
from middleware.replay import recount
from middleware.spelling import Spellings
from middleware.stops import Hit

BROKEN = "\ufffd"
_CHARACTER = 4  # tokens, at most
_OVERLAP = 32


def place(choice: Choice, ids: Sequence[int], rules: Rules, grammar: Grammar, spellings: Spellings) -> tuple[int, bool]:
    """How many of `ids` to keep: up to the limit, or else up to the answer. Also whether it was the limit."""
    spans = recount(choice.start.on(grammar), ids, False, spellings)
    channels = [span.channel for span in spans for _ in range(span.tokens)]
    thinking = [at for at, channel in enumerate(channels) if channel is Channel.THINKING]
    over = rules.limit is not None and len(thinking) > rules.limit
    if over:
        limit = rules.limit or 0
        keep = thinking[limit - rules.wrap_up if rules.wrap_up <= limit else limit]
    else:
        keep = after_thinking = max(thinking[-1] + 1 if thinking else 0, choice.tokens)
        while keep < len(channels) and channels[keep] is Channel.MARKUP:
            keep += 1
        if channels[keep : keep + 1] == [Channel.TOOL]:
            keep = after_thinking
    return max(whole_characters(ids, keep, spellings), choice.tokens), over


def whole_characters(ids: Sequence[int], keep: int, spellings: Spellings) -> int:
    """Backs up to a point that ends a character as well as a token."""
    ends = range(keep, max(keep - _CHARACTER, -1), -1)
    texts = spellings.of(*(ids[max(end - _CHARACTER, 0) : end] for end in ends))
    return next((end for end, text in zip(ends, texts, strict=True) if not text.endswith(BROKEN)), keep)


def catch_up(choice: Choice, ids: Sequence[int], held: list[Step], grammar: Grammar, spellings: Spellings) -> Step:
    """The step that takes the choice from what it has read to the end of `ids`."""
    read = min(choice.tokens, len(ids))
    window = range(max(read - _OVERLAP, 0), read)
    start = max((at + 1 for at in window if ids[at] in grammar.by_id), default=window.start)
    before, whole = spellings.of(ids[start:read], ids[start:])
    # The engine may have kept back the end of `before`: part of a character, or what might begin a stop string.
    shown = bytes(choice.reader.said[-_OVERLAP:]).decode(errors="ignore")[-8:]
    before = before.rstrip(BROKEN) if whole[: len(before)] != before else before
    ends = (n for n in range(len(before), 0, -1) if before[:n].endswith(shown) or shown.endswith(before[:n]))
    given = next(ends, len(before)) if shown else 0

    logprobs: list[Json | None] = []
    for step in held:
        entries = step.logprobs or []
        late = max(len(entries) - step.tokens, 0)
        logprobs[max(len(logprobs) - late, 0) :] = [*[None] * (step.tokens - len(entries)), *entries]
    kept = [entry for entry in logprobs[: len(ids) - read] if entry]
    return Step(text=whole[given:], tokens=len(ids) - read, ids=ids[read:], logprobs=kept)


def inserted(ids: Sequence[int], text: str, spellings: Spellings, *, logprobs: bool) -> Step:
    """Tokens of our own, which were certain."""
    step = Step(text=text, tokens=len(ids), ids=ids)
    if logprobs:
        texts = spellings.of(*([token] for token in ids))
        step.logprobs = [{**logprob_entry(token, 0.0), "top_logprobs": []} for token in texts]
    return step


def past_stop(ids: Sequence[int], hit: Hit, spellings: Spellings) -> int:
    """How many tokens at the end of `ids` came wholly after the stop string."""
    if hit.tokens < 2:
        return 0
    start = max(len(ids) - hit.tokens - len(hit.stop.encode()), 0)  # no token is shorter than a byte
    earlier, *texts = spellings.of(*(ids[start : len(ids) - dropped] for dropped in range(hit.tokens, -1, -1)))
    more = [text.count(hit.stop) > earlier.count(hit.stop) for text in texts]
    return hit.tokens - 1 - more.index(True) if True in more else 0


def before_unseen_call(choice: Choice, grammar: Grammar) -> int:
    """How many ids to keep if the last step ran on into a call, of which the engine's parser has shown nothing."""
    openers = "".join(grammar.format.tool_start) if grammar.format else ""
    for at in range(max(len(choice.ids) - _OVERLAP, 0), len(choice.ids)):
        atom = grammar.by_id.get(choice.ids[at])
        if atom and atom.text in openers and atom.text not in choice.reader.text().translate(grammar.names):
            return at
    return len(choice.ids)
