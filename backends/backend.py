"""One engine, and what is known of its models."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import orjson
import structlog

from backends import errors
from backends.answers import Answers
from backends.client import CHAT, EngineClient, Headers
from backends.dialects.base import VLLM, dialect_of
from backends.errors import EngineError
from backends.profile import ModelCard, Profile
from backends.samples import PLAIN
from middleware.errors import ApiError
from middleware.types import Json

log = structlog.get_logger()

Probe = Callable[[EngineClient, ModelCard, Headers], Awaitable[Profile]]

_REFUSED = (401, 403)
_READY_SECONDS = 3
_FIRST_RETRY_SECONDS = 5


@dataclass(slots=True)
class _Attempt:
    task: asyncio.Task[Profile]
    headers: Headers


class Backend:
    def __init__(self, client: EngineClient, probe: Probe, max_age: float) -> None:
        self.client = client
        self.url = client.url
        self.credential: dict[str, str] = {}
        self.healthy = True
        self.load = 0  # requests in flight
        self._probe = probe
        self._max_age = max_age
        self.models: dict[str, ModelCard] = {}
        self._profiles: dict[str, Profile] = {}
        self.answers: defaultdict[str, Answers] = defaultdict(Answers)  # by model
        self._attempts: dict[str, _Attempt] = {}
        self._retry_seconds: dict[str, float] = {}  # for provisional profiles; it doubles with each probe
        self._takes_any_name = False
        self._losses = 0
        self._stale = False  # the list of models, which routing still uses while the engine is away

    def use_key(self, key: str | None) -> None:
        self.credential = {"Authorization": f"Bearer {key}"} if key else {}

    def set_health(self, healthy: bool) -> None:
        if healthy != self.healthy:
            self.healthy = healthy
            (log.info if healthy else log.error)("backend_up" if healthy else "backend_down", backend=self.url)

    async def profile(self, model: str | None, caller: Headers) -> Profile:
        """`caller` holds the credential that probes use if the backend has none of its own."""
        self._forget_if_restarted()
        headers = self.credential or caller
        try:
            name = await self._listed(model, headers)
            if (known := self._profiles.get(name)) is None:
                return await self._probed(name, headers)
        except EngineError as error:
            if error.status not in _REFUSED:
                raise errors.ProbeFailed(error) from None
            if self.credential:
                raise errors.KeyRefused() from None
            raise
        if time.monotonic() - known.born > min(self._retry_seconds.get(name, self._max_age), self._max_age):
            known.born = time.monotonic()
            self._attempt(name, headers)  # nobody waits: the old profile serves until there is a new one
        return known

    async def model_cards(self, headers: Headers) -> list[Json]:
        listed = (await self.client.ask("/v1/models", None, headers)).get("data")
        if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
            raise errors.Malformed("a reply to /v1/models without a list of models")
        return listed

    async def list_models(self, headers: Headers) -> list[str]:
        cards = await self.model_cards(headers)
        self.models = {model.name: model for model in (_listed(card, cards) for card in cards)}
        self._stale = False
        return list(self.models)

    async def check(self) -> bool:
        """Generates nothing, as SGLang's /health would. A locked engine that refuses us is up."""
        try:
            async with asyncio.timeout(_READY_SECONDS):
                if any(model.dialect is VLLM for model in self.models.values()):
                    # It goes on listing its models when its engine is dead.
                    response = await self.client.open("/health", None, self.credential)
                    body = await self.client.read(response, 1 << 20)
                    if response.status >= 500:  # any other refusal is a gateway's, and says nothing of the engine
                        raise errors.from_reply(response.status, body)
                await self.list_models(self.credential)
            self.set_health(True)
        except (ApiError, TimeoutError) as error:
            self.set_health(isinstance(error, EngineError) and error.status in _REFUSED and not self.credential)
        return self.healthy

    def close(self) -> None:
        for attempt in self._attempts.values():
            attempt.task.cancel()

    def chat_models(self) -> list[str]:
        """Returns the listed models, without those that were seen to refuse chat, such as embedding models."""
        return [name for name in self.models if not (name in self._profiles and self._profiles[name].refuses_chat)]

    async def takes_unlisted(self, model: str, headers: Headers) -> bool:
        """Asks the engine for one token under a name that it does not list.

        vLLM may load an adapter on its first use, or may have been told to take any name.
        """
        body = orjson.dumps({**PLAIN, "model": model, "max_tokens": 1})
        try:
            await self.client.read(await self.client.generate(CHAT, body, headers), 1 << 20)
            self._takes_any_name = model not in await self.list_models(headers)
        except ApiError:
            return False
        return True

    def _forget_if_restarted(self) -> None:
        if self._losses != self.client.losses:
            self._losses = self.client.losses
            self._stale, self._profiles, self._takes_any_name = True, {}, False
            self.answers.clear()

    async def _listed(self, model: str | None, headers: Headers) -> str:
        """Profiles are kept under listed names alone, so clients cannot make the cache grow."""
        if self._stale or (name := self.match(model)) is None:
            try:
                await self.list_models(headers)
            except ApiError as error:
                log.warning("probe_failed", backend=self.url, status=error.status, error=error.code)
                raise
            name = self.match(model)
        if name is None and model and await self.takes_unlisted(model, headers):
            name = self.match(model)
        if name is None:
            raise errors.NoSuchModel(model)
        return name

    def match(self, model: str | None) -> str | None:
        if model in self.models:
            return model
        for name, listed in self.models.items():
            if not model or self._takes_any_name or not (listed.dialect or VLLM).checks_model:
                return name
        return None

    async def _probed(self, name: str, headers: Headers) -> Profile:
        while True:
            attempt = self._attempt(name, headers)
            try:
                return await asyncio.shield(attempt.task)
            except EngineError as error:
                # Another caller's key was refused, which says nothing of ours.
                if error.status not in _REFUSED or attempt.headers == headers:
                    raise

    def _attempt(self, name: str, headers: Headers) -> _Attempt:
        if name not in self._attempts:
            task = asyncio.create_task(self._run_probe(name, headers))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._attempts[name] = _Attempt(task, headers)
        return self._attempts[name]

    async def _run_probe(self, name: str, headers: Headers) -> Profile:
        try:
            profile = await self._probe(self.client, self.models.get(name) or ModelCard(name, None, None), headers)
        except ApiError as error:
            log.warning("probe_failed", backend=self.url, model=name, status=error.status, error=error.code)
            if error.status == 404:
                self._stale = True  # the engine may have come back with another model
            raise
        finally:
            del self._attempts[name]
        self._keep(name, profile)
        self.answers.pop(name, None)
        log.info(
            "model_probed",
            backend=self.url,
            model=name,
            engine=profile.capabilities.dialect.name,
            format=profile.format_name,
            evidence=profile.evidence.value,
            marker_ids=profile.token_ids,
        )
        return profile

    def _keep(self, name: str, profile: Profile) -> None:
        """Stores a profile. A provisional one is probed again soon, and replaces a complete one only if it recurs."""
        if not profile.provisional:
            self._retry_seconds.pop(name, None)
            self._profiles[name] = profile
            return
        self._forget_if_restarted()  # a gateway may refuse a route by closing the connection, as a restart does
        if name in self._retry_seconds or name not in self._profiles:
            self._profiles[name] = profile
        self._retry_seconds[name] = 2 * self._retry_seconds.get(name, _FIRST_RETRY_SECONDS / 2)


def _listed(entry: Json, cards: list[Json]) -> ModelCard:
    """An adapter's card has no context length, but it names the model whose length applies."""
    parent = next((card for card in cards if entry.get("parent") and card.get("id") == entry["parent"]), {})
    context = entry.get("max_model_len") or parent.get("max_model_len")
    return ModelCard(
        str(entry.get("id")), dialect_of(entry.get("owned_by")), context if isinstance(context, int) else None
    )
