"""Drives the core as an engine would, without sockets."""

import codecs
import itertools
import random

from middleware.apis.base import Options
from middleware.apis.chat import CHAT
from middleware.events import FinishReason, PartDelta, PartKind, PartStart, Tokens
from middleware.formats.table import MarkerTable, Reading
from middleware.output import cuts
from middleware.output.choice import Choice
from middleware.request.model import View
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import NeedsText, TokenText
from middleware.steps import Evidence, Step
from proxy.config import catalogue
from tests.support.scripted import Tokenizer

OPENINGS = {
    "harmony": "<|channel|>analysis<|message|>",
    "muse": " to=self<|message|>",
    "inkling": "<|content_thinking|>",
}
FORMATS = {format.name: format for format in catalogue.built_in()}
# It has the tags of the `think` formats and of Harmony. A word with its space is one token, and "🦜" is three.
TOKENIZER = Tokenizer(added=["<think>", "</think>", "<tool_call>", *FORMATS["harmony"].tags])
END_OF_TURN = TOKENIZER.ids["<|im_end|>"]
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


def steps_of(tokenizer, ids, batches, evidence, lag=0, skip_special=False, ends=True):
    """As an engine sends them: whole characters only, `lag` characters late, and no text for the stop token."""
    decoder, waiting, at = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
    for size in itertools.cycle(batches):
        part, at = ids[at : at + size], at + size
        last = ends and at >= len(ids)
        waiting += decoder.decode(b"".join(tokenizer.piece(t, skip_special) for t in part[: -1 if last else None]))
        ready = len(waiting) if last else max(len(waiting) - lag, 0)
        step = Step(text=waiting[:ready], tokens=len(part), ids=part if evidence is Evidence.IDS else None)
        waiting = waiting[ready:]
        if last:
            step.finish, step.end_of_turn = FinishReason.STOP, True
        yield step
        if at >= len(ids):
            return


def steps_for(script, batches=(1,), evidence=Evidence.IDS, *, ends=False):
    """Returns the steps of a script. With `ends`, the model then ends its turn."""
    ids = TOKENIZER.script(script) + [END_OF_TURN] * ends
    return list(steps_of(TOKENIZER, ids, batches, evidence, ends=ends))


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


def start_for(format="think", evidence=Evidence.IDS):
    """Returns the splitter and the stream's traits with which a choice begins."""
    table = table_for(FORMATS[format], TOKENIZER, evidence)
    return Splitter.new(table), StreamTraits(evidence, TokenText({}), has_ids=evidence is Evidence.IDS)


def choice_for(format="think", evidence=Evidence.IDS, *, rules=None, stops=None, **view):
    return Choice(0, *start_for(format, evidence), View(**view), rules, stops)


def feed(choice, steps):
    """Sends steps through the choice's gate until the choice wants no more, as a leg does. Returns the choice."""
    for step in steps:
        if not choice.interrupted:
            resolved(TOKENIZER, choice.admit, step)
            resolved(TOKENIZER, choice.read_ready)
    return choice


def cut(choice):
    """Lets a choice whose gate has closed read up to the cut, and returns the place of that cut."""
    ids, held, table, token_text = choice.ids_with_held(), choice.gate.held, choice.table, choice.traits.token_text
    place = resolved(TOKENIZER, cuts.place, choice, ids, table, token_text)
    choice.attach(choice.traits, table)
    for step in resolved(TOKENIZER, cuts.catch_up, choice, ids[: place.keep], held, table, token_text):
        resolved(TOKENIZER, choice.read, step)
    resolved(TOKENIZER, choice.recount, table)
    return place


def end_at_stop(choice):
    """Ends a choice if it has met a stop string, and discards the tokens after that string. Returns the choice."""
    if hit := choice.stop_hit:
        discard = resolved(TOKENIZER, cuts.past_stop, choice.ids, hit, choice.traits.token_text)
        choice.end_at_stop(Step(finish=FinishReason.STOP, stop_string=hit.stop), discard)
    return choice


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
