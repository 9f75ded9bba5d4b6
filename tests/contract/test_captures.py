"""Streams recorded from the real engines, replayed byte for byte through the proxy."""

import json

import pytest
from aiohttp import web

from tests.support import captures
from tests.support.harness import CHAT, DIALECTS, scripted, thinking_ids
from tests.support.scripted import Model, Tokenizer

CASES = [
    (engine, case)
    for engine in DIALECTS
    for case, record in captures.load(engine).items()
    if record["path"] == CHAT and record["content_type"].startswith("text/event-stream")
]
RECORDED_IDS = {piece: token for token, piece in captures.PIECES.items()}


def events_of(record):
    return [json.loads(line[6:]) for line in record["response"].split("\n\n") if line.startswith("data: {")]


def ids_of(events):
    ids = {}
    for event in events:
        ids.update(enumerate((event.get("sglext") or {}).get("output_ids") or ()))
        for choice in event.get("choices", ()):
            if choice.get("token_ids"):
                ids.setdefault(choice["index"], []).extend(choice["token_ids"])
    return ids


class Recorded(Tokenizer):
    def piece(self, token, skip_special=False):
        if token in self.names or token not in captures.PIECES:
            return super().piece(token, skip_special)
        return captures.PIECES[token]

    def ordinary(self, text):
        pieces = super().ordinary(text.replace("assistant", "ass\0istant"))
        return [
            RECORDED_IDS.get(Tokenizer.piece(self, token), token)
            for token in pieces
            if Tokenizer.piece(self, token) != b"\0"
        ]


async def replay(engine, record, cut):
    """The scripted engine answers the probes, offering what the recording offers."""
    events = events_of(record)
    special = ("<think>", "</think>") if record["model_variant"] == "special" else ()
    names = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2, "<think>": 3, "</think>": 4, "<tool_call>": 5}
    tokenizer = Recorded(added=names, special={name: names[name] for name in (*list(names)[:3], *special)})
    options = {
        "reasoning_parser": "--reasoning-parser" in record["server_flags"],
        "ids": bool(ids_of(events)) or any(event.get("prompt_token_ids") for event in events),
        "counts": any(event.get("usage") and event.get("choices") for event in events),
    }

    async def recorded(request, _):
        if request.path != CHAT:
            return None
        response = web.StreamResponse(headers={"Content-Type": record["content_type"]})
        await response.prepare(request)
        data = record["response"].encode()
        for at in range(0, len(data), cut):
            await response.write(data[at : at + cut])
        if record["transport_error"]:
            request.transport.close()
        return response

    async with scripted(
        engine, Model(tokenizer=tokenizer), settings={"schema_after_thinking": False}, **options
    ) as client:
        await client.chat()
        client.engine.intercept = recorded
        body = {name: value for name, value in record["request"].items() if name != "rid"}
        return await client.chat(**{**body, "stream_options": {"include_usage": True}})


@pytest.mark.parametrize(("engine", "case"), CASES)
async def test_recording(engine, case):
    record = captures.load(engine)[case]
    if engine == "sglang" and record["model_variant"] == "special" and "skip_special_false" not in case:
        # We ask for special tokens, so this is not a stream that we would get. Its ids still settle the count.
        reply = await replay(engine, record, 1 << 20)
        assert reply.reasoning_tokens == len(thinking_ids(ids_of(events_of(record))[0], opened="preopened" in case))
        return
    reply = await replay(engine, record, 37)
    if "error" in case or "killed" in case or "abort" in case:
        assert reply.error["message"]
        return
    ids = ids_of(events_of(record))
    if not ids:
        raw = "".join(c["delta"].get("content") or "" for event in events_of(record) for c in event["choices"])
        thinking, _, answer = raw.removeprefix("<think>").partition("</think>")
        assert (reply.split, reply.estimated) == ((thinking.strip("\n"), answer.lstrip("\n")), True)
        return

    gated = "--reasoning-parser" in record["server_flags"]
    opened = "continue_in_reasoning" in case or ("preopened" in case and (gated or "schema" not in case))
    thoughts = {index: thinking_ids(tokens, opened=opened) for index, tokens in ids.items()}
    assert (reply.reasoning_tokens, reply.estimated) == (sum(map(len, thoughts.values())), False)
    if engine == "sglang" and "literal" in case:
        return  # recorded without running counts, so the first match in the text wins
    for index, thought in thoughts.items():
        said, tokens = reply.choices[index], ids[index]
        assert said.thinking.strip("\n\ufffd ") == captures.decode(thought).strip("\n\ufffd ")
        if not said.calls and "stop_in" not in case:
            answer = tokens[tokens.index(4) + 1 :] if 4 in tokens else [] if thought else tokens
            assert said.content == captures.decode(answer).removesuffix("<|im_end|>").lstrip("\n")
