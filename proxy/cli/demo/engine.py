"""Implements the demo's mock engine, which serves the demo's model as a vLLM with no parsers would."""

import asyncio
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from middleware.apis.chat.sse import DONE, frame
from middleware.types import Json
from proxy.cli.demo import model

NAME = "demo"
_SECONDS_PER_TOKEN = 0.005
_NOT_IMITATED = ("response_format", "structured_outputs", "logprobs", "prompt_logprobs", "use_beam_search")


def create_engine() -> web.Application:
    """Returns the mock engine, with just the routes that the proxy needs to probe it and use it."""
    app = web.Application(middlewares=[_refuse_bad_requests], client_max_size=64 << 20)
    app.router.add_get("/v1/models", _models)
    app.router.add_get("/health", _models)
    app.router.add_post("/tokenize", _tokenize)
    app.router.add_post("/detokenize", _detokenize)
    app.router.add_post("/v1/chat/completions", _chat)
    return app


@web.middleware
async def _refuse_bad_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return _refusal("The demo's mock engine cannot read this request.")


def _refusal(message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": 400}}, status=400)


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": NAME, "object": "model", "owned_by": "vllm"}]})


async def _tokenize(request: web.Request) -> web.Response:
    body = await request.json()
    tokens = model.encode(model.render(body) if "messages" in body else body["prompt"])
    return web.json_response({"count": len(tokens), "tokens": tokens})


async def _detokenize(request: web.Request) -> web.Response:
    return web.json_response({"prompt": model.decode((await request.json())["tokens"])})


async def _chat(request: web.Request) -> web.StreamResponse:
    """Streams the model's reply, up to the request's limit on tokens. The proxy may give the prompt as ids."""
    body = await request.json()
    if body.get("n") not in (None, 1) or not body.get("stream") or any(map(body.get, _NOT_IMITATED)):
        return _refusal("The demo's mock engine only streams fixed replies. This request needs a real engine.")
    if body.get("tools") and body.get("tool_choice") != "none":
        return _refusal("The demo's mock engine has no tool parser.")
    prompt = (body.get("kv_transfer_params") or {}).get("prompt_token_ids") or model.encode(model.render(body))
    tokens = model.generate(prompt)[: body.get("max_completion_tokens") or body.get("max_tokens")]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    try:
        for chunk in _chunks(prompt, tokens):
            await response.write(frame(chunk))
            await asyncio.sleep(_SECONDS_PER_TOKEN)
        await response.write(DONE)
    except ConnectionError:
        pass  # the proxy has cut the thinking, or its client has left
    return response


def _chunks(prompt: list[int], tokens: list[int]) -> list[Json]:
    """Returns a chunk with the prompt's ids, one for each token, and one with the usage."""
    head = {"id": "chatcmpl-demo", "object": "chat.completion.chunk", "created": int(time.time()), "model": NAME}
    role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    chunks = [{**head, "choices": [role], "prompt_token_ids": prompt}]
    for number, token in enumerate(tokens, 1):
        text = model.decode([token]).removesuffix(model.END_OF_TURN)
        finish = "stop" if not text else "length" if number == len(tokens) else None
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish, "token_ids": [token]}
        chunks.append({**head, "choices": [choice]})
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "total_tokens": len(prompt) + len(tokens)}
    return [*chunks, {**head, "choices": [], "usage": usage}]
