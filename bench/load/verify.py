"""Reads recordings after a measurement, to check each reply and to find when each of its tokens came."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

import orjson

from bench.load.client import Recording
from bench.load.plan import Json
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
    # This maps a token's position to the time at which it came. Markers are left out.
    arrivals: dict[int, float] = field(default_factory=dict)


def verify(recording: Recording, format: str, splits: bool) -> Reply:
    """Returns the recorded reply, or raises `Failed` if it is not the one that its plan asked for.

    A gateway that splits must give the exact thinking, answer and count. Any other must give the whole text.
    """
    plan, reply = recording.plan, Reply()
    script = plan.script(format)
    thinking, content, times, lengths = [], [], [], [0]
    for when, chunk in _chunks(recording):
        if "error" in chunk:
            raise Failed(f"sent an error: {chunk['error']}")
        reply.usage = chunk.get("usage") or reply.usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or choice.get("message") or {}
            thinking.append(delta.get("reasoning_content") or "")
            content.append(delta.get("content") or "")
            times.append(when)
            lengths.append(lengths[-1] + _length(thinking[-1] + content[-1]))
            reply.finish = choice.get("finish_reason") or reply.finish
            for call in delta.get("tool_calls") or ():
                reply.call_id = call.get("id") or reply.call_id
                reply.arguments += call["function"].get("arguments") or ""
    reply.thinking, reply.content = "".join(thinking), "".join(content)

    _expect("finish_reason", reply.finish, "tool_calls" if plan.call else "stop")
    _expect("the tool call", reply.arguments, script.arguments)
    if splits:
        counted = (reply.usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        _expect("the thinking", reply.thinking, "".join(script.thinking))
        _expect("the answer", reply.content, "".join(script.answer))
        _expect("reasoning_tokens", counted, script.reasoning_tokens)
    else:
        _expect("the text", reply.thinking + reply.content, "".join(script.pieces))
    if not plan.call:
        _expect("completion_tokens", reply.usage.get("completion_tokens"), plan.tokens)

    # A token has arrived once the text received is as long as the script up to that token.
    token = length = 0
    for pieces, words in (
        (script.opening, False),
        (script.thinking, True),
        (script.between, False),
        (script.answer, True),
    ):
        for piece in pieces:
            if size := _length(piece) * (words or not splits):
                length += size
                if words:
                    reply.arrivals[token] = times[bisect.bisect_left(lengths, length) - 1]
            token += 1
    return reply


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
    _expect("the end of the stream", body[-8:], b"[DONE]\n\n")
    pending = bytearray()
    for offset, part in response.parts():
        offset -= len(pending)
        *events, pending = (pending + part).split(b"\n\n")
        for event in events:
            offset += len(event) + 2
            if event.startswith(b"data: {"):
                yield recording.times[bisect.bisect_left(recording.sizes, offset)], orjson.loads(event[6:])
