"""POST /v1/chat/completions."""

import asyncio
from typing import cast, get_args

from aiohttp import web

from backends.link import Link
from middleware import request as chat_request
from middleware.errors import invalid
from middleware.request import ChatRequest, ReasoningField
from proxy import access, inbound
from proxy.generation import Generation
from proxy.logs import RECORD, Record, as_api_error
from proxy.plan import make_plan
from proxy.reply import Reply, StreamedReply
from proxy.service import SERVICE, Service


async def chat_completions(http: web.Request) -> web.StreamResponse:
    service, record = http.app[SERVICE], http[RECORD]
    settings = service.settings
    request = chat_request.parse(
        (await inbound.json_body(http, settings))[1],
        field=_reasoning_field(http) or settings.reasoning_field,
        exact_text=settings.exact_text,
        always_usage=settings.always_usage,
    )
    record.model, record.stream = request.model, request.stream
    return await _Exchange(http, service, request, record).serve()


class _Exchange:
    def __init__(self, http: web.Request, service: Service, request: ChatRequest, record: Record) -> None:
        self._http = http
        self._service = service
        self._request = request
        self._record = record
        self._generation: Generation | None = None

    async def serve(self) -> web.StreamResponse:
        request, record = self._request, self._record
        reply, heartbeat = Reply(request, record.request_id), None
        if request.stream:
            reply = StreamedReply(request, record.request_id, self._http, {})
            heartbeat = asyncio.create_task(reply.keep_alive(self._service.settings.heartbeat, self._open_choice))
        try:
            try:
                may_think = await self._generate(reply)
            finally:
                if heartbeat:
                    heartbeat.cancel()
        except ConnectionError:
            raise
        except Exception as error:
            return await reply.fail(as_api_error(error, record))
        return await reply.close(may_think=may_think)

    async def _generate(self, reply: Reply) -> bool:
        backend, record = self._service.backend, self._record
        record.backend = backend.url
        headers = access.engine_headers(self._http, self._service.settings, backend, record.request_id)
        profile = await backend.profile(self._request.model, access.credential(headers))
        record.format = profile.format_name
        link = Link(backend, profile, headers)
        plan = await make_plan(self._request, link, self._service.settings)
        record.skipped = ",".join(plan.skipped) or None
        self._generation = Generation(plan, link, reply, record)
        await self._generation.run()
        return profile.format is not None

    def _open_choice(self) -> int | None:
        return self._generation.open_choice() if self._generation else 0


def _reasoning_field(http: web.Request) -> ReasoningField | None:
    value = http.headers.get("X-Reasoning-Field", "").strip().lower()
    if value and value not in get_args(ReasoningField):
        raise invalid("X-Reasoning-Field", f"must be one of {', '.join(get_args(ReasoningField))}")
    return cast(ReasoningField, value) if value else None
