"""Drives the core as an engine would, without sockets."""

import codecs
import itertools
import random

from middleware.apis.base import Options
from middleware.apis.chat import CHAT
from middleware.events import FinishReason, PartDelta, PartKind, PartStart, Tokens
from middleware.formats.table import MarkerTable, Reading
from middleware.output.choice import Choice
from middleware.request.model import View
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import NeedsText, TokenText
from middleware.steps import Evidence, Step

OPENINGS = {
    "harmony": "<|channel|>analysis<|message|>",
    "muse": " to=self<|message|>",
    "inkling": "<|content_thinking|>",
}
_TABLES = {}


def seeded(cases, name=""):
    """Yields a source of randomness for each case of a property. It costs far less than Hypothesis does."""
    return (random.Random(f"{name}{number}") for number in range(cases))


def any_batches(rng):
    """Returns the sizes of an engine's steps, which repeat."""
    return [rng.randint(1, 7) for _ in range(rng.randint(1, 6))]


def any_script(rng, pieces):
    """Returns up to 14 pieces with a token boundary between each two. Short scripts are the more likely."""
    return "\0".join(rng.choices(pieces, k=min(rng.randint(0, 14), rng.randint(0, 20))))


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


def table_for(format, tokenizer, evidence=Evidence.IDS):
    """Returns the marker table for a stream. Tests share it, since compiling one takes longer than most scripts."""
    ids = {} if evidence is Evidence.TEXT else tokenizer.ids
    key = id(format), *ids.items()  # a format has no hash, and its table keeps it alive
    if key not in _TABLES:
        _TABLES[key] = MarkerTable(format, ids)
    return _TABLES[key]


def split(format, tokenizer, script, batches, evidence, tools=True, **options):
    """Returns the thinking, the answer, the calls and the settled count."""
    ids = [*tokenizer.script(script), tokenizer.add("<|stop|>", special=True)]
    token_text = TokenText({})
    table = table_for(format, tokenizer, evidence)
    stream = StreamTraits(evidence, token_text, evidence is Evidence.IDS, lagging=bool(options.get("lag")))
    choice = Choice(0, Splitter.new(table, reading=Reading(tools)), stream, View(ids=True))
    for step in steps_of(tokenizer, ids, batches, evidence, **options):
        resolved(tokenizer, choice.read, step)
    events = choice.take_events()
    if evidence is Evidence.IDS:
        assert ids_of(events) == ids
    if not choice.reader.splitter.exact or evidence is Evidence.TEXT:
        choice.learn_ids(ids)
        resolved(tokenizer, choice.recount, table)
    calls = "".join(text for kind, text in parts_of(events) if kind == "tool_call")
    return *split_of(events), calls, choice.thinking_tokens
