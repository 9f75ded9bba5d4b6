"""Implements the demo's mock engine, which streams a reply recorded from vLLM with a tiny test model, as vLLM does."""

import asyncio
import re
import time

from aiohttp import web

from middleware.apis.chat.sse import DONE, frame
from middleware.types import Json

MODEL = "demo"
QUESTION = "Which tag ends your thinking?"

_END_OF_TURN = 2
_PROMPT_START, _PROMPT_END = [1, 4093, 198], [2, 198, 1, 520, 9531, 198]
# The model spells the closing tag twice from ordinary tokens. Only id 4 is the real one.
_REPLY = [
    (3, "<think>"), (198, "\n"), (504, "The"), (7771, " tag"), (314, " is"), (22577, " </"), (17400, "think"),
    (46, ">"), (26885, " spelled"), (578, " out"), (30, "."), (198, "\n"), (4, "</think>"), (1116, "\n\n"),
    (1589, "It"), (314, " is"), (22577, " </"), (17400, "think"), (18128, ">,"), (347, " as"), (9079, " plain"),
    (1694, " text"), (30, "."), (_END_OF_TURN, ""),
]  # fmt: skip
_TEXTS = {
    **dict(_REPLY),
    1: "<|im_start|>",
    _END_OF_TURN: "<|im_end|>",
    4093: "user",
    520: "ass",
    9531: "istant",
}
_TAGS = {text: token for token, text in _TEXTS.items() if token <= 4}
_FIRST_CHARACTER = 100_000  # any other character's id is this plus its code point
_SECONDS_PER_TOKEN = 0.03


def create_engine() -> web.Application:
    """Returns the mock engine, with just the routes that the proxy needs to probe it and use it."""
    app = web.Application()
    app.router.add_get("/v1/models", _models)
    app.router.add_get("/health", _models)
    app.router.add_post("/tokenize", _tokenize)
    app.router.add_post("/detokenize", _detokenize)
    app.router.add_post("/v1/chat/completions", _chat)
    return app


def _encode(text: str) -> list[int]:
    """Returns the ids of a text: one for each special tag, and one for each other character."""
    parts = re.findall("|".join(map(re.escape, _TAGS)) + "|.", text, re.DOTALL)
    return [_TAGS.get(part) or _FIRST_CHARACTER + ord(part) for part in parts]


def _prompt(body: Json) -> list[int]:
    """Returns the ids of a prompt that holds only the request's last message."""
    return [*_PROMPT_START, *_encode(str(body["messages"][-1].get("content"))), *_PROMPT_END]


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]})


async def _tokenize(request: web.Request) -> web.Response:
    body = await request.json()
    tokens = _prompt(body) if "messages" in body else _encode(body.get("prompt", ""))
    return web.json_response({"count": len(tokens), "tokens": tokens})


async def _detokenize(request: web.Request) -> web.Response:
    tokens = (await request.json()).get("tokens", [])
    texts = (chr(t - _FIRST_CHARACTER) if t >= _FIRST_CHARACTER else _TEXTS.get(t, "") for t in tokens)
    return web.json_response({"prompt": "".join(texts)})


async def _chat(request: web.Request) -> web.StreamResponse:
    """Streams the recorded reply, whatever the question is, up to the request's limit on tokens."""
    body = await request.json()
    if body.get("n") not in (None, 1) or body.get("kv_transfer_params"):
        message = "The demo's engine sends one recorded reply from its start. This request needs a real engine."
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)
    prompt, tokens = _prompt(body), _REPLY[: body.get("max_completion_tokens") or body.get("max_tokens")]
    head = {
        "id": "chatcmpl-demo",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": MODEL,
    }
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    await response.write(frame({**head, "choices": [role], "prompt_token_ids": prompt}))
    for number, (token, text) in enumerate(tokens, 1):
        await asyncio.sleep(_SECONDS_PER_TOKEN)
        finish = "stop" if token == _END_OF_TURN else "length" if number == len(tokens) else None
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish, "token_ids": [token]}
        await response.write(frame({**head, "choices": [choice]}))
    usage = {
        "prompt_tokens": len(prompt),
        "completion_tokens": len(tokens),
        "total_tokens": len(prompt) + len(tokens),
    }
    await response.write(frame({**head, "choices": [], "usage": usage}) + DONE)
    return response
