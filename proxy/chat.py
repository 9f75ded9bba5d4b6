"""POST /v1/chat/completions."""

from typing import cast, get_args

from aiohttp import web

from middleware import request as chat_request
from middleware.errors import invalid
from middleware.request import ReasoningField
from proxy import access, inbound
from proxy.exchange import Exchange
from proxy.logs import RECORD
from proxy.reply import Reply, StreamedReply
from proxy.service import SERVICE


async def chat_completions(http: web.Request) -> web.StreamResponse:
    service, record = http.app[SERVICE], http[RECORD]
    settings = service.settings
    caller = access.caller_of(http, settings)
    record.session_id = caller.session
    request = chat_request.parse(
        (await inbound.json_body(http, settings))[1],
        field=_reasoning_field(http) or settings.reasoning_field,
        exact_text=settings.exact_text,
        always_usage=settings.always_usage,
    )
    record.model, record.stream = request.model, request.stream
    reply = StreamedReply(request, record.request_id, http, {}) if request.stream else Reply(request, record.request_id)
    return await Exchange(service, caller, request, reply, record).serve()


def _reasoning_field(http: web.Request) -> ReasoningField | None:
    value = http.headers.get("X-Reasoning-Field", "").strip().lower()
    if value and value not in get_args(ReasoningField):
        raise invalid("X-Reasoning-Field", f"must be one of {', '.join(get_args(ReasoningField))}")
    return cast(ReasoningField, value) if value else None
