"""An OTLP receiver on loopback. It takes HTTP and gRPC, and decodes both with the protocol's own protobuf classes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as grpc_service
from opentelemetry.proto.trace.v1 import trace_pb2

from proxy.http import server


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    is_leg: bool
    failed: bool
    start: int
    end: int
    attributes: dict
    resource: dict


class Receiver:
    def __init__(self):
        self.url = self.grpc_url = None
        self.status = 200  # what HTTP is answered with
        self.spans, self.headers, self.raw = [], [], b""

    @property
    def requests(self):
        return [span for span in self.spans if not span.is_leg]

    def legs_of(self, request):
        legs = (span for span in self.spans if span.is_leg and (span.trace, span.parent) == (request.trace, request.id))
        return sorted(legs, key=lambda span: span.attributes["thinkproxy.leg"])

    async def post(self, request):
        if self.status == 200:
            self._take(service.ExportTraceServiceRequest.FromString(await request.read()), request.headers)
        return web.Response(status=self.status, content_type="application/x-protobuf")

    def Export(self, export, context):
        self._take(export, dict(context.invocation_metadata()))
        return service.ExportTraceServiceResponse()

    def _take(self, export, headers):
        self.headers.append(headers)
        self.raw += export.SerializeToString()
        for group in export.resource_spans:
            self.spans += [_span(span, group.resource) for scope in group.scope_spans for span in scope.spans]


@contextlib.asynccontextmanager
async def receiving():
    receiver, app, rpc = Receiver(), web.Application(), grpc.server(ThreadPoolExecutor(1))
    app.router.add_post("/v1/traces", receiver.post)
    grpc_service.add_TraceServiceServicer_to_server(receiver, rpc)
    receiver.grpc_url = f"http://127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"
    rpc.start()
    try:
        async with server.listening(app, "127.0.0.1", 0) as receiver.url:
            yield receiver
    finally:
        rpc.stop(0).wait()


def _span(span, resource):
    return Span(
        span.name,
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        span.kind == trace_pb2.Span.SPAN_KIND_CLIENT,
        span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        {each.key: _value(each.value) for each in span.attributes},
        {each.key: _value(each.value) for each in resource.attributes},
    )


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
