"""Defines how a resumable stream is named, and how its request and its checkpoint are stored.

Other replicas read these, and they may run an earlier or a later release. The keys are therefore written out by hand.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import orjson

from middleware.apis import APIS
from middleware.apis.base import Api, Options
from middleware.apis.responses.decode import ResponsesRequest
from middleware.apis.seal import Seal
from middleware.errors import ApiError
from middleware.output.journal import Progress
from middleware.packed import Packed, Packer, to_json
from middleware.request.model import Request
from middleware.request.preset import Preset
from middleware.types import Json
from state.store import FORMAT
from state.streams import Inheritance

# The first release had only this API. It takes any stream whose name is 32 hex digits for one of that API, and looks
# for no other. So the streams of every other API have that API's name in front.
_UNNAMED_API = "chat"
_NAME = re.compile(r"(?:([a-z]+)_)?[0-9a-f]{32}")


def stream_name(api: Api, reply_id: str) -> str:
    return reply_id if api.name == _UNNAMED_API else f"{api.name}_{reply_id}"


def api_of_stream(name: str) -> Api | None:
    """Returns the API whose bytes a stream holds, or None if this release knows no stream with such a name."""
    found = _NAME.fullmatch(name)
    return APIS.get(found[1] or _UNNAMED_API) if found else None


@dataclass(frozen=True, slots=True)
class StoredRequest:
    """Holds all that another proxy needs to run a request again."""

    api: Api
    body: Json | Packed  # as the client sent it
    options: Options
    request: Request
    session: str | None
    request_id: str
    history: Sequence[Json] | Packed = ()  # the items of the stored response from which the request goes on
    trace: dict[str, str] = field(default_factory=dict, kw_only=True)  # the headers that name the request's span

    @property
    def background(self) -> bool:
        return isinstance(self.request, ResponsesRequest) and self.request.background

    def packed(self, packer: Packer, *, storable: bool) -> Self:
        """Returns all of this packed. Unless it must stay `storable`, what only `to_bytes` needs is dropped."""
        request, options = self.request.packed(packer), replace(self.options, history=())
        if not storable:
            return replace(self, body={}, options=options, request=request, history=())
        body, history = packer.pack(self.body), packer.pack(self.history)
        return replace(self, body=body, options=options, request=request, history=history)

    def to_bytes(self) -> bytes:
        view, options = self.request.view, self.options
        members = "model", "defaults", "overrides", "name"
        alias = {"alias": {name: getattr(options.preset, name) for name in members}} if options.preset else {}
        return to_json(
            {
                "v": FORMAT,
                "api": self.api.name,
                "body": self.body,
                "options": {"field": view.field, "exact_text": view.exact_text, "always_usage": view.usage, **alias},
                # The first release fails on any further key in `options`, which is right only for an alias.
                "more_options": {
                    "reply_id": options.reply_id,
                    "may_store": options.may_store,
                    "raw_thinking": options.raw_thinking,
                    "history": self.history,
                    "restore": options.restore,
                },
                "session": self.session,
                "request_id": self.request_id,
                **({"trace": self.trace} if self.trace else {}),
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes, seal: Seal) -> Self | None:
        """Returns None if another release stored the request, and this one does not know its format, API or body."""
        stored = orjson.loads(data)
        api = APIS.get(stored.get("api", _UNNAMED_API))
        if api is None or stored["v"] > FORMAT:
            return None
        given, more = stored["options"], stored.get("more_options", {})
        options = Options(
            exact_text=given["exact_text"],
            always_usage=given["always_usage"],
            reply_id=more.get("reply_id", ""),
            seal=seal,
            may_store=more.get("may_store", False),
            raw_thinking=more.get("raw_thinking", False),
            history=more.get("history", ()),
            restore=more.get("restore", True),
            preset=Preset(alias["model"], alias["defaults"], alias["overrides"], alias.get("name"))
            if (alias := given.get("alias"))
            else None,
        )
        try:
            request = api.decode(stored["body"], options).with_reasoning_field(given["field"])
        except ApiError:
            return None
        found = cls(api, stored["body"], options, request, stored["session"], stored["request_id"], options.history)
        return replace(found, trace=stored.get("trace", {}))


def checkpoint_of(progress: Progress) -> bytes:
    """Returns all of `progress` but its journal entries, which are stored apart."""
    return orjson.dumps(
        {
            "usage": progress.engine_usage,
            "prompt_tokens": progress.prompt_tokens,
            "estimated": progress.estimated,
            "writer": progress.encoder,
            "model": progress.model,
        }
    )


def progress_of(inheritance: Inheritance) -> Progress:
    checkpoint = orjson.loads(inheritance.checkpoint)
    return Progress(
        entries=[entry for journal in inheritance.journals for entry in orjson.loads(journal)],
        engine_usage=checkpoint.get("usage", {}),
        prompt_tokens=checkpoint.get("prompt_tokens", 0),
        estimated=checkpoint.get("estimated", False),
        model=checkpoint.get("model"),
        encoder=checkpoint["writer"],
    )
