"""Defines every setting, with its default and its help text. Flags and variables are made from this one list."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator
from redis.exceptions import RedisError

from backends.client import base_url
from backends.dialects.guarded import is_guarded
from middleware.formats.schema import Marker, OneOrMore
from middleware.request.model import ReasoningField
from proxy.config.aliases import Alias, Sampling, alias_among, with_distinct_names
from proxy.config.callers import NamedCaller, check_distinct
from proxy.config.table import Key, Mebibytes, Seconds, Table, Tokens
from proxy.routes import RELAYED, SERVED_OR_RELAYED
from state.redis.clients import SCHEMES, client_for

# These headers are reserved: they carry a key or the request's id, or change how a message is sent or read.
_OWN_HEADERS = re.compile(
    r"authorization|x-api-key|x-request-id|host|connection|content-.*|transfer-encoding|te|upgrade|expect"
    r"|accept-encoding|x-body-compressed|x-sglext-.*",
    re.IGNORECASE,
)


class SettingsError(Exception):
    """Start-up cannot go on. The message names the setting."""


def _url(url: str) -> str:
    """Checks an engine's URL, and returns its base."""
    parts = urlsplit(url.strip())
    if parts.scheme == "dns+https":
        raise ValueError("cannot be dns+https, since an engine's certificate would be checked against its address")
    schemes = ("http", "https", "dns+http")
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0 or re.search(r"\s", parts.netloc):
        raise ValueError("must be a URL such as http://127.0.0.1:8000, or dns+http://engines:8000")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("must have no password, query or fragment; a key goes in `backend_key`")
    return base_url(url.strip())


def _redis(url: str) -> str:
    """Checks a Redis URL by building a client for it, without connecting."""
    if url.partition("://")[0] not in SCHEMES:
        raise ValueError(f"must be a URL such as redis://127.0.0.1:6379, with one of the schemes {', '.join(SCHEMES)}")
    try:
        client_for(url).connection_pool.make_connection()
    except (ValueError, TypeError, RedisError):  # their messages may quote the password, so none is passed on
        raise ValueError("has a host, port, database or option that redis-py does not accept") from None
    return url


def _origin(origin: str) -> str:
    """Returns an origin in the form in which a browser sends it, since the two are compared exactly."""
    origin = origin.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][\w+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError("must be * alone, or one origin in ASCII, such as https://chat.example.com")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _route(name: str) -> str:
    """Returns the name of a relayed route, which an operator may give by its name or its path."""
    for known, routes in RELAYED.items():
        if name in (known, routes[0][1]):
            return known
    raise ValueError(f"must be one of {', '.join(RELAYED)}")


def _api(name: str) -> str:
    """Returns the name of an API that the proxy can either serve or relay."""
    for known in SERVED_OR_RELAYED:
        if name.lower() in (known, RELAYED[known][0][1]):
            return known
    raise ValueError(f"must be {' or '.join(SERVED_OR_RELAYED)}")


def _guarded(name: str) -> str:
    """Checks that a body field is one that the proxy refuses by default."""
    if not is_guarded(name):
        raise ValueError(f"`{name}` is not a guarded field")
    return name


def _header(name: str) -> str:
    """Checks that a header's name is well formed, and is not one of the reserved ones."""
    if not re.fullmatch(r"[\w-]+", name, re.ASCII) or _OWN_HEADERS.fullmatch(name):
        raise ValueError(f"`{name}` is not a header that can be used for this")
    return name


Url = Annotated[str, AfterValidator(_url)]


class BackendAddress(Table):
    """Holds an engine's URL, and the key that the proxy has for it."""

    url: Url
    key: Key | None = Field(None, repr=False)


class ModelRule(Table):
    """Holds the settings for the models whose name matches a glob."""

    match: str = Field(min_length=1)
    format: str | None = None
    start: Marker | None = None
    end: Marker | None = None
    tool_syntax: str | None = None
    budget: Tokens | None = None
    max_budget: Tokens | None = None
    effort_budgets: dict[Literal["minimal", "low", "medium", "high", "xhigh", "max"], Tokens] = Field(
        default_factory=dict
    )
    wrap_up: str | None = None
    answer_reserve: Tokens | None = None
    stop_loops: bool | None = None
    schema_after_thinking: bool | None = None
    thinking_sampling: Sampling | None = None
    non_thinking_sampling: Sampling | None = None

    @model_validator(mode="after")
    def _one_way_to_name_a_format(self) -> Self:
        if bool(self.start) != bool(self.end) or (self.start and self.format):
            raise ValueError("give either `format`, or both `start` and `end`")
        return self


class Settings(Table):
    """Holds all the settings. A field that has a description is also a flag and a variable."""

    backend: Annotated[tuple[Url, ...], OneOrMore] = Field(
        (), description="An engine's URL. dns+http://NAME:PORT is every address of NAME."
    )
    backend_key: Key | None = Field(None, repr=False, description="The API key that the proxy sends to the engines.")
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8080, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    workers: int = Field(1, ge=1, le=256, description="Processes to run. Several need --redis to store anything.")
    shutdown_grace: float = Field(25, ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    cors_origin: Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], OneOrMore] = Field(
        (), description="An origin whose web pages may call the proxy, or * for all."
    )

    api_key: Annotated[tuple[Key, ...], OneOrMore] = Field(
        (), repr=False, description="An API key that the proxy accepts. With none, the engine checks keys."
    )
    api_key_file: str | None = Field(None, description="A file of API keys to accept, one on each line.")
    metrics_key: Annotated[tuple[Key, ...], OneOrMore] = Field(
        (), repr=False, description="An API key for /metrics. With none, anyone can read the metrics."
    )
    disable_route: Annotated[tuple[Annotated[str, AfterValidator(_route)], ...], OneOrMore] = Field(
        (), description="A route to turn off, such as completions or tokenize."
    )
    relay_api: Annotated[tuple[Annotated[str, AfterValidator(_api)], ...], OneOrMore] = Field(
        (), description="An API, responses or messages, whose requests go to the engine unread."
    )
    relay_fallback: bool = Field(
        True, description="Pass a request on unread if it needs a feature that only the engine has."
    )
    allow_field: Annotated[tuple[Annotated[str, AfterValidator(_guarded)], ...], OneOrMore] = Field(
        (), description="A request field that is refused by default, such as priority, to allow."
    )
    forward_header: Annotated[tuple[Annotated[str, AfterValidator(_header)], ...], OneOrMore] = Field(
        (), description="A further request header to pass to the engine."
    )

    reasoning_field: ReasoningField = Field(
        "reasoning_content", description="The field in which the Chat Completions API returns the thinking."
    )
    responses_thinking: Literal["summary", "content"] = Field(
        "summary", description="The field in which the Responses API returns the thinking."
    )
    exact_text: bool = Field(False, description="Keep the newlines next to tags such as </think>.")
    always_usage: bool = Field(False, description="End every stream with usage, even if the client did not ask.")
    heartbeat: Seconds = Field(
        15, description="Seconds of silence after which a stream gets an empty keep-alive event."
    )

    wrap_up: str = Field("", description="A phrase to add to the thinking when a budget cuts it short.")
    answer_reserve: Tokens = Field(0, description="Tokens of `max_tokens` that the thinking must leave for the answer.")
    stop_loops: bool = Field(False, description="End thinking that repeats itself, so that the model answers.")
    schema_after_thinking: bool = Field(
        True, description="Apply a JSON schema only to the answer, so that the model can think first."
    )
    parse_tool_calls: bool = Field(True, description="Parse tool calls for an engine that has no tool parser.")

    redis: Annotated[str, AfterValidator(_redis)] | None = Field(
        None, repr=False, description="The URL of the Redis that replicas share. Without it, state is in the process."
    )
    redis_timeout: Seconds = Field(0.25, description="Seconds to wait for Redis before testing whether it works.")
    remember: bool = Field(True, description="Store thinking, and put it back when a client drops it.")
    store_responses: bool = Field(
        True, description="Store Responses API requests and replies, unless a request opts out."
    )
    seal_key: Annotated[tuple[Annotated[Key, Field(min_length=32)], ...], OneOrMore] = Field(
        (),
        repr=False,
        description="A secret for the thinking that clients send back. The first encrypts, and all decrypt.",
    )
    state_ttl: Seconds = Field(86_400, description="Seconds that stored state is kept after its last use.")
    scope_mb: Mebibytes = Field(64, description="MiB that one caller may store of each kind of record.")
    local_state_mb: Mebibytes = Field(256, description="MiB of state that the process may hold if there is no Redis.")
    tenant_header: Annotated[str, AfterValidator(_header)] | None = Field(
        None, description="A request header that names a tenant, whose stored state is kept apart."
    )
    anonymous_sessions: bool = Field(False, description="Let callers with no API key read and delete sessions.")

    retries: int = Field(1, ge=0, description="How many times a failed request may move to another backend.")
    retry_budget: float = Field(0.75, ge=0, description="The share of the pool's recent requests that may be retried.")
    eject_seconds: float = Field(
        10, ge=0, allow_inf_nan=False, description="Seconds for which a failing backend first gets no requests."
    )
    hang_timeout: Seconds = Field(
        10, description="Seconds that a backend may send nothing before its requests move to another."
    )
    hold_tool_calls: bool = Field(False, description="Send tool calls only when complete, so that they can fail over.")
    health_interval: Seconds = Field(3, description="Seconds between health checks.")
    resume_grace: Seconds = Field(60, description="Seconds that a resumable stream goes on with nobody reading it.")
    stream_ttl: Seconds = Field(600, description="Seconds that a resumable stream is kept after its end.")

    engine_timeout: Seconds = Field(1800, description="Seconds that an engine may stay silent on a request.")
    coarse_steps: bool = Field(
        True, description="Ask the engine for many tokens at a time for a non-streaming request."
    )
    probe_max_age: Seconds = Field(600, description="Seconds after which the proxy detects a model's behaviour again.")
    max_body_mb: int = Field(64, ge=1, description="The largest request body, in MiB.")
    max_streams: int = Field(10_000, ge=1, description="Requests that each worker may have open.")
    memory_mb: Mebibytes | None = Field(
        None, description="MiB that each worker's open requests may hold. By default it suits the memory limit."
    )
    upload_timeout: Seconds = Field(60, description="Seconds that a request may take to arrive.")
    send_timeout: Seconds = Field(300, description="Seconds that a client may leave its reply unread.")

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The lowest level to log.")
    log_format: Literal["auto", "json", "console"] = Field(
        "auto", description="`auto` is `console` on a terminal and `json` elsewhere."
    )

    # These can be set only in the file.
    backends: tuple[BackendAddress, ...] = ()
    callers: tuple[NamedCaller, ...] = ()
    models: tuple[ModelRule, ...] = ()
    aliases: Annotated[tuple[Alias, ...], AfterValidator(with_distinct_names)] = ()
    formats: dict[str, dict[str, Any]] = Field(default_factory=dict)
    tool_syntaxes: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("callers")
    @classmethod
    def _distinct_callers(cls, callers: tuple[NamedCaller, ...], info: ValidationInfo) -> tuple[NamedCaller, ...]:
        check_distinct(callers, info.data.get("api_key", ()))
        return callers

    @property
    def has_keys(self) -> bool:
        """Whether the proxy checks callers' keys itself."""
        return bool(self.api_key or self.callers)

    @property
    def stateless(self) -> bool:
        """Whether nothing can be stored, because there are several workers and no Redis for them to share."""
        return self.workers > 1 and not self.redis

    @property
    def routes_without_cap(self) -> list[str]:
        """The routes on which a request can be relayed, and so escape a `max_budget`. It is empty if none is set."""
        if all(rule.max_budget is None for rule in self.models):
            return []
        names = ["completions", *(name for name in SERVED_OR_RELAYED if self.relay_fallback or name in self.relay_api)]
        return [RELAYED[name][0][1] for name in names if name not in self.disable_route]

    def alias_for(self, name: object) -> Alias | None:
        """Returns the alias that a request's `model` names, if it names one."""
        return alias_among(self.aliases, name)

    def rule_for(self, model: str) -> ModelRule:
        """Returns the first rule that matches a model's name, or a rule that sets nothing."""
        return next((rule for rule in self.models if fnmatchcase(model, rule.match)), _NO_RULE)


_NO_RULE = ModelRule(match="*")
