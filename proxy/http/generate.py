"""POST /v1/chat/completions."""

from typing import cast, get_args

from aiohttp import web

from middleware.errors import invalid
from middleware.request.controls import asks_for_inline
from middleware.request.model import ReasoningField, Request, parse
from proxy.http import auth
from proxy.http.body import json_body
from proxy.http.responses import json_response
from proxy.lifecycle.exchange import Exchange
from proxy.lifecycle.reply import Reply, StreamedReply
from proxy.resumable import owner
from proxy.service import SERVICE
from proxy.telemetry.logs import RECORD
from proxy.transport.client import ClientStream


async def chat_completions(http: web.Request) -> web.StreamResponse:
    service, record = http.app[SERVICE], http[RECORD]
    settings = service.settings
    caller = auth.caller_of(http, settings)
    record.session_id = caller.session
    body = (await json_body(http, settings))[1]
    request = parse(
        body,
        field=_reasoning_field(http) or ("inline" if asks_for_inline(body) else None) or settings.reasoning_field,
        exact_text=settings.exact_text,
        always_usage=settings.always_usage,
    ).without_tags_in_a_grammar()
    record.model, record.stream = request.model, request.stream
    if _asks_to_be_resumable(http, request):
        return await owner.start(http, service, caller, body, request, record)
    spout = ClientStream(http) if request.stream else None
    reply = StreamedReply(request, record.request_id, spout) if spout else Reply(request, record.request_id)
    if error := await Exchange(service, caller, request, reply, record).serve():
        raise error
    return spout.response if spout else json_response(reply.body(may_think=record.format != "none"))


def _asks_to_be_resumable(http: web.Request, request: Request) -> bool:
    value = http.headers.get("X-Resumable", "false").strip().lower()
    if value not in ("true", "false"):
        raise invalid("X-Resumable", "must be true or false")
    if value == "true" and not request.stream:
        raise invalid("X-Resumable", 'needs `"stream": true`')
    if value == "true" and http.app[SERVICE].settings.stateless:
        raise invalid("X-Resumable", "needs `--redis` on a proxy with several workers")
    return value == "true"


def _reasoning_field(http: web.Request) -> ReasoningField | None:
    value = http.headers.get("X-Reasoning-Field", "").strip().lower()
    if value and value not in get_args(ReasoningField):
        raise invalid("X-Reasoning-Field", f"must be one of {', '.join(get_args(ReasoningField))}")
    return cast(ReasoningField, value) if value else None
