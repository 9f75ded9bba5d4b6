"""One request to an engine: what is sent for a client's request, and how to read what comes back."""

from dataclasses import dataclass

from backends import echo
from backends.chunks import ChunkReader
from backends.profile import Profile
from middleware.events import Evidence, Json
from middleware.grammar import Grammar
from middleware.history import moved_to
from middleware.readers import Stream
from middleware.request import ChatRequest
from middleware.spelling import Spellings


@dataclass(slots=True)
class Call:
    path: str
    body: Json
    chunks: ChunkReader
    stream: Stream
    grammar: Grammar
    may_echo: bool  # the prompt must be checked before any text is believed

    @property
    def streamed(self) -> bool:
        return bool(self.body["stream"])


def chat_call(request: ChatRequest, profile: Profile, spellings: Spellings) -> Call:
    wire, dialect = profile.wire, profile.wire.dialect
    body = dialect.own_grammar(request.body)
    # Not `in (None, False)`: zero is a real value of `prompt_logprobs`.
    streamed = request.stream or all(body.get(name) is None or body[name] is False for name in dialect.whole_only)

    has_ids = wire.has_ids or (wire.has_final_ids and not streamed)
    has_counts = wire.has_counts and streamed and not has_ids
    lagging = streamed and dialect.text_lags_with_stop and bool(body.get("stop"))
    engine_splits = profile.engine_splits(tools=request.has_tools)
    if engine_splits:
        evidence = Evidence.ENGINE
    else:
        evidence = Evidence.IDS if has_ids else Evidence.COUNTS if has_counts and not lagging else Evidence.TEXT

    body["stream"] = streamed
    options = body.pop("stream_options", None) or {}
    if streamed:
        running = {"continuous_usage_stats": True} if has_counts else {}
        body["stream_options"] = {**options, "include_usage": True, **running}
    if wire.asks_for_ids:
        body.update(dialect.stream_flags if streamed else dialect.whole_flags)
        if engine_splits and "separate_reasoning" in dialect.stream_flags:
            body["separate_reasoning"] = True
    if profile.history_field not in (None, "reasoning_content"):
        body["messages"] = [moved_to(profile.history_field, message) for message in request.messages]

    client_wants_special = body.get("skip_special_tokens") is False
    # With ids on the stream, a marker needs no text. Leaving it out keeps all other special tokens out too.
    ask_special = profile.hides_markers and not (wire.has_ids or engine_splits or client_wants_special)
    may_echo = dialect.echoes_broken_prompt and echo.avoid(body)
    if ask_special:
        body["skip_special_tokens"] = False

    return Call(
        "/v1/chat/completions",
        body,
        ChunkReader(
            request.body,
            request.view.hide_thinking,
            has_counts,
            profile.other_special if ask_special else None,
        ),
        Stream(
            evidence,
            spellings,
            has_ids,
            lagging,
            unwanted=(profile.special or ()) if ask_special else (),
            printed=profile.printed[body.get("skip_special_tokens") is False or bool(body.get("tools"))],
        ),
        profile.text_grammar if evidence is Evidence.TEXT else profile.grammar,
        may_echo,
    )
