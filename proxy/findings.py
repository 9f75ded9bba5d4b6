"""What will not work with a model, and how to fix it. A problem can make replies wrong; a limit cannot."""

from collections.abc import Iterator

from backends.dialects import SGLANG
from backends.profile import Profile
from middleware.errors import ApiError
from middleware.events import Evidence, Json
from middleware.formats import Format

_PIN = "Pin a format under [[models]] in the config"


def finding(what: str, fix: str) -> Json:
    return {"what": what, "fix": fix}


def failure(error: ApiError) -> Json:
    if error.status in (401, 403) or error.code == "backend_key_refused":
        return finding("The engine wants a key, or refuses this one.", "Give its key with --backend-key.")
    if error.code == "engine_unreachable" or error.status == 404:
        return finding(error.message, "Check that this is the URL of a running vLLM or SGLang server.")
    return finding(error.message, "See the engine's log.")


def problems(profile: Profile) -> Iterator[Json]:
    format, wire = profile.format, profile.wire
    if format is None:
        return
    if profile.suspect:
        what = f"The config pins {format.name}, but the model's markers are those of {profile.suspect}."
        yield finding(what, "Correct the pin, or remove it.")
    if not profile.tokenizes or not (profile.renders or wire.has_ids):
        what = "The engine cannot show its prompts, so a request that changes the starting state is split wrongly."
        yield finding(what, "Upgrade the engine, or let /tokenize and /detokenize through to it.")
    if format.engine_only and not wire.gates:
        yield finding("This format's markers have no text.", "Start the engine with its --reasoning-parser.")


def limits(profile: Profile) -> Iterator[Json]:
    format, wire = profile.format, profile.wire
    if format is None:
        if profile.suspect:
            what = "The vocabulary has thinking tags, but nothing shows that the model uses them, so nothing is split."
            yield finding(what, f'If it does think: {_PIN}, with format = "{profile.suspect}".')
        return
    if profile.alternatives:
        what = f"Probes cannot tell {format.name} from {', '.join(profile.alternatives)}. Their common grammar is used."
        yield finding(what, f"{_PIN} if the model re-opens its thinking, or quotes tool tags in it.")
    if format.name == "inferred":
        yield finding(f"The tags {format.start[0]} and {format.end[0]} were inferred.", f"{_PIN} if they are wrong.")
    if not (wire.has_ids or wire.has_final_ids):
        what = "The engine gives no token ids, so counts may be estimates."
        yield finding(what, "Upgrade it; on SGLang, use the Python front end.")
    if profile.evidence is Evidence.ENGINE:
        what = "The engine's own parser splits the text, and its mistakes stay."
        yield finding(what, "Start it without --reasoning-parser, unless the model is gpt-oss.")
    elif not profile.grammar.by_id or profile.evidence is Evidence.TEXT:
        yield finding("Markers are matched as text, so a quoted closer ends the thinking.", "There is no fix.")
    if format.routed and wire.dialect is SGLANG and not wire.gates:
        what = "With SGLang's tool parser on and its reasoning parser off, requests with tools lose their thinking."
        yield finding(what, "Start SGLang with both parsers, or with neither.")
    if profile.renders and not (profile.switch and profile.switch.off is not None):
        yield finding("The template has no known switch that turns thinking off.", "There is no fix.")
    if profile.renders and not profile.history_field:
        what = "Earlier thinking does not reach the prompt: the template or the engine drops it."
        yield finding(what, "Serve the model with a template that reads `reasoning_content`.")


def sample_problems(sample: Json, catalogue: list[Format]) -> Iterator[Json]:
    if sample["finish_reason"] == "stop" and not sample["content"].strip():
        yield finding("The sample ended with no answer: its closer may not have been recognised.", f"{_PIN}.")
    markers = (marker for each in catalogue for marker in each.end + each.answer_end + each.header_end)
    if marker := next((marker for marker in markers if " " not in marker and marker in sample["content"]), None):
        yield finding(f"The sample's answer holds the marker {marker}.", f"{_PIN}.")
