"""Reads recordings after a measurement, to check each reply and to find when each of its tokens came."""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import orjson

from bench.load import render, text
from bench.load.client import Recording
from bench.load.plan import Json, Plan
from bench.process import Failed


@dataclass(slots=True)
class Reply:
    """What a client received in one reply."""

    thinking: str = ""
    content: str = ""
    call_id: str = ""
    arguments: str = ""
    finish: str | None = None
    usage: Json = field(default_factory=dict)
    ids: list[int] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    # This maps a token's position to the time at which it came. Markers are left out.
    arrivals: dict[int, float] = field(default_factory=dict)


def verify(recording: Recording, format: str, splits: bool) -> Reply:
    """Returns the recorded reply, or raises `Failed` if it is not the one that its plan asked for.

    A gateway that splits must give the exact thinking, answer and count. Any other must give the whole text.
    """
    plan, reply = recording.plan, Reply()
    script = plan.script(format)
    thinking, content, times, lengths = [], [], [], [0]
    length = 0
    for when, event in _chunks(recording):
        if "error" in event:
            raise Failed(f"sent an error: {event['error']}")
        chunk = event if plan.api == "chat" else _as_chunk(event)
        reply.ids += (chunk.get("sglext") or {}).get("output_ids", [[]])[0]
        reply.usage = chunk.get("usage") or reply.usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or choice.get("message") or {}
            thinking.append(delta.get("reasoning_content") or "")
            content.append(delta.get("content") or "")
            reply.ids += choice.get("token_ids") or ()
            reply.logprobs += (choice.get("logprobs") or {}).get("content") or ()
            reply.finish = choice.get("finish_reason") or reply.finish
            for call in delta.get("tool_calls") or ():
                reply.call_id = call.get("id") or reply.call_id
                reply.arguments += call["function"].get("arguments") or ""
            length += _length(thinking[-1] + content[-1])
            times.append(when)
            lengths.append(length + len(reply.arguments))
    reply.thinking, reply.content = "".join(thinking), "".join(content)

    _expect("finish_reason", reply.finish, "tool_calls" if plan.call else "stop")
    _expect("the tool call", reply.arguments, script.arguments)
    if splits:
        counted = (reply.usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        _expect("the thinking", reply.thinking, "".join(text.texts(script.thinking)))
        _expect("the answer", reply.content, "".join(text.texts(script.answer)))
        _expect("reasoning_tokens", counted, script.reasoning_tokens)
    else:
        _expect("the text", reply.thinking + reply.content, "".join(text.texts(script.pieces)))
    if script.call or not plan.call:
        _expect("completion_tokens", reply.usage.get("completion_tokens"), plan.tokens)
    _check_extras(reply, plan, format)

    # A token has arrived once the text received is as long as the script up to that token.
    token = length = 0
    for pieces, words in (
        (script.opening, False),
        (script.thinking, True),
        (script.between, False),
        (script.answer, True),
        (script.call[: text.BEFORE_ARGUMENTS], False),
        (script.call[text.BEFORE_ARGUMENTS : -text.AFTER_ARGUMENTS], True),
    ):
        for piece in text.texts(pieces):
            if size := _length(piece) * (words or not splits):
                length += size
                if words:
                    reply.arrivals[token] = times[bisect.bisect_left(lengths, min(length, lengths[-1])) - 1]
            token += 1
    return reply


def _check_extras(reply: Reply, plan: Plan, format: str) -> None:
    """Checks the ids or the logprobs, if the plan asked for them."""
    if plan.asks in ("ids", "final_ids"):
        _expect("the ids", reply.ids, render.output_ids(format, plan))
    if plan.asks == "logprobs":
        pieces = plan.script(format).pieces  # SGLang gives none for the token that ends the turn.
        got = [(entry["token"], entry["logprob"], bytes(entry["bytes"])) for entry in reply.logprobs[: len(pieces)]]
        _expect("the logprobs", got, [(piece, text.logprob(piece), piece.encode()) for piece in pieces])


def _as_chunk(event: Json) -> Json:
    """Returns what an event of Responses or Messages says, as a chunk of Chat."""
    match event:
        case {"type": "response.reasoning_summary_text.delta" | "response.reasoning_text.delta", "delta": thinking}:
            return {"choices": [{"delta": {"reasoning_content": thinking}}]}
        case {"delta": {"type": "thinking_delta", "thinking": thinking}}:
            return {"choices": [{"delta": {"reasoning_content": thinking}}]}
        case {"type": "response.output_text.delta", "delta": said} | {"delta": {"type": "text_delta", "text": said}}:
            return {"choices": [{"delta": {"content": said}}]}
        case {"type": "response.completed", "response": {"usage": usage}} | {
            "delta": {"stop_reason": "end_turn"},
            "usage": usage,
        }:
            (thought,) = usage["output_tokens_details"].values()
            counts = {"completion_tokens": usage["output_tokens"]}
            counts["completion_tokens_details"] = {"reasoning_tokens": thought}
            return {"choices": [{"finish_reason": "stop"}], "usage": counts}
    return {}


def _length(text: str) -> int:
    """Counts the characters other than newlines.

    A splitter must hold newlines back until it has seen whether a marker follows, so they cannot be timed.
    """
    return len(text) - text.count("\n")


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise Failed(f"{what} was wrong: {got!r:.80} for {wanted!r:.80}")


def _chunks(recording: Recording) -> Iterator[tuple[float, Json]]:
    """Yields each chunk, with the time of the read that completed it. A whole reply counts as one chunk."""
    response = recording.response
    if not recording.complete:
        raise Failed(f"closed the connection after {len(response.data)} bytes")
    if (status := response.first_line()[1]) != "200":
        raise Failed(f"answered {status}: {response.body()[:200].decode(errors='replace')}")
    if (body := response.body()).startswith(b"{"):
        yield recording.times[-1], orjson.loads(body)
        return
    ending = b'"message_stop"}\n\n' if recording.plan.api == "messages" else b"[DONE]\n\n"
    _expect("the end of the stream", body[-len(ending) :], ending)
    if recording.plan.asks == "resumable":  # Only events that were stored are numbered in a row.
        numbers = [int(number) for number in re.findall(rb"^id: (\d+)", body, re.MULTILINE)]
        _expect("the ids of the events", numbers, list(range(1, body.count(b"\n\n") + 1)))
    pending = bytearray()
    for offset, part in response.parts():
        offset -= len(pending)
        *events, pending = (pending + part).split(b"\n\n")
        for event in events:
            offset += len(event) + 2
            if (data := event.rpartition(b"\n")[2]).startswith(b"data: {"):
                yield recording.times[bisect.bisect_left(recording.sizes, offset)], orjson.loads(data[6:])
