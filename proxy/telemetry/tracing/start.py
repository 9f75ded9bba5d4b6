"""Decides from the `OTEL_*` variables whether a worker traces, and with which exporters."""

import os

import structlog

from proxy import signals
from proxy.telemetry.tracing.base import Tracer, Unusable

log = structlog.get_logger()

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def start_tracer() -> Tracer:
    """Returns the tracer that the variables ask for, or one that does nothing.

    A fault is logged and does not stop the proxy, because a platform may set these variables for all that it runs.
    """
    try:
        if not (exporters := _exporters()):
            return Tracer()
        from proxy.telemetry.tracing.export import new_provider
        from proxy.telemetry.tracing.spans import SdkTracer, load_propagator

        with signals.held():
            tracer = SdkTracer(load_propagator(), new_provider(exporters))
    except ImportError:
        reason = "the OTEL_* variables ask for tracing, which needs an extra: pip install 'thinkproxy[otel]'"
    except Unusable as error:
        reason = str(error)
    except Exception as error:  # the SDK's message may quote a variable that holds a key
        reason = f"the SDK could not start with these OTEL_* variables ({type(error).__name__})"
    else:
        log.info("tracing", exporters=exporters)
        return tracer
    log.warning("tracing_disabled", reason=reason)
    return Tracer()


def _exporters() -> list[str]:
    """Returns the names of the exporters' entry points. An endpoint alone is enough to ask for OTLP."""
    if _variable("OTEL_SDK_DISABLED").lower() == "true":
        return []
    given = _variable("OTEL_TRACES_EXPORTER").lower() or ("otlp" if _otlp_variable("ENDPOINT") else "")
    names = [name.strip() for name in given.split(",") if name.strip() not in ("", "none")]
    return [_otlp_exporter() if name == "otlp" else name for name in names]


def _otlp_exporter() -> str:
    protocol = _otlp_variable("PROTOCOL").lower() or "http/protobuf"
    if protocol not in _OTLP:
        raise Unusable(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_OTLP)}, not {protocol}")
    endpoint = _otlp_variable("ENDPOINT")
    if protocol != "grpc" and endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise Unusable("OTEL_EXPORTER_OTLP_ENDPOINT must begin with http:// or https://, unless the protocol is grpc")
    return _OTLP[protocol]


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
