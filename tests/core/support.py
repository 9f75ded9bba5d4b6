"""Drives the core as an engine would, without sockets."""

import codecs
import itertools

from middleware.apis.base import Options
from middleware.apis.chat import CHAT
from middleware.events import FinishReason, PartDelta, PartKind, PartStart, Tokens
from middleware.split.token_text import NeedsText
from middleware.steps import Evidence, Step

OPENINGS = {
    "harmony": "<|channel|>analysis<|message|>",
    "muse": " to=self<|message|>",
    "inkling": "<|content_thinking|>",
}


def steps_of(tokenizer, ids, batches, evidence, lag=0, skip_special=False):
    """As an engine sends them: whole characters only, `lag` characters late, and no text for the stop token."""
    decoder, waiting, at = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
    for size in itertools.cycle(batches):
        part, at = ids[at : at + size], at + size
        last = at >= len(ids)
        waiting += decoder.decode(b"".join(tokenizer.piece(t, skip_special) for t in part[: -1 if last else None]))
        ready = len(waiting) if last else max(len(waiting) - lag, 0)
        step = Step(text=waiting[:ready], tokens=len(part), ids=part if evidence is Evidence.IDS else None)
        waiting = waiting[ready:]
        if last:
            step.finish, step.end_of_turn = FinishReason.STOP, True
        yield step
        if last:
            return


def resolved(tokenizer, attempt, *arguments):
    """Runs a function of the core, and gives it the text of any ids that it needs."""
    while True:
        try:
            return attempt(*arguments)
        except NeedsText as need:
            for run in need.runs:
                need.token_text.record(run, tokenizer.decode(run))


def text_of(events, kind):
    return "".join(event.text for event in events if isinstance(event, PartDelta) and event.part.kind is kind)


def split_of(events):
    return text_of(events, PartKind.THINKING), text_of(events, PartKind.TEXT)


def parts_of(events):
    """Returns each part in order, as its kind and its text. A call's text begins with its tool's name."""
    texts = {event.part: event.part.tool for event in events if isinstance(event, PartStart)}
    for event in events:
        if isinstance(event, PartDelta):
            texts[event.part] += event.text
    return [(part.kind.value, text) for part, text in texts.items()]


def ids_of(events):
    return [token for event in events if isinstance(event, Tokens) for token in event.ids]


def request_for(**fields):
    return CHAT.decode({"model": "m", "messages": [{"role": "user", "content": "Hi"}], **fields}, Options())
