"""Keeps track of one engine: its health, the models that it lists, and their profiles."""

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
from backends.dialects import VLLM, dialect_of
from backends.dialects.base import Dialect
from backends.errors import EngineError
from backends.profile import ModelCard, Profile
from backends.samples import PLAIN
from backends.standing import Standing
from middleware.errors import ApiError
from middleware.types import Json

log = structlog.get_logger()

Probe = Callable[[EngineClient, ModelCard, Headers], Awaitable[Profile]]

_KEY_REFUSED = (401, 403)
_READY_SECONDS = 3
_FIRST_RETRY_SECONDS = 5
_PROBES_IF_BUSY = 3  # a probe makes many requests, and one 429 among them must not fail all who wait for it


@dataclass(slots=True)
class _RunningProbe:
    """A probe in progress, with the credential that it uses."""

    task: asyncio.Task[Profile]
    headers: Headers


class Backend:
    """One engine at one URL, with what is known of its models.

    A model is probed when it is first used, and again once its profile is `max_age` seconds old.
    """

    def __init__(self, client: EngineClient, probe: Probe, max_age: float, eject_seconds: float) -> None:
        self.client = client
        self.url = client.url
        self.credential: dict[str, str] = {}
        self.healthy = True
        self.standing = Standing(eject_seconds)
        self._checked = False  # a health check has ended
        self._checking: asyncio.Task[bool] | None = None
        self.load = 0  # requests in flight
        self.silent_requests = 0  # those that the engine answers only at their end
        self.cuts_silence = False  # a gateway before the engine has been seen to give up on such a request
        self._probe = probe
        self._max_age = max_age
        self.models: dict[str, ModelCard] = {}
        self._profiles: dict[str, Profile] = {}
        self.answers: defaultdict[str, Answers] = defaultdict(Answers)  # by model
        self._running_probes: dict[str, _RunningProbe] = {}
        self._retry_seconds: dict[str, float] = {}  # how soon each provisional profile is probed again
        self._takes_any_name = False
        self._losses_seen = self._outages_seen = 0
        self._renew: set[str] = set()  # these profiles still serve, but a broken connection has cast doubt on them
        self._outdated: dict[str, Profile] = {}  # from before an outage; they serve if the engine is too busy to probe
        self._models_stale = False  # `models` must be fetched again; routing still uses it while the engine is away

    @property
    def dialect(self) -> Dialect | None:
        return next((card.dialect for card in self.models.values()), None)

    @property
    def is_ready(self) -> bool:
        """Whether the engine has been seen to answer, and has not been found down since."""
        return self.healthy and (self._checked or bool(self.models))

    def use_key(self, key: str | None) -> None:
        """Sets the key that the proxy sends to this engine. None means that it has no key of its own."""
        self.credential = {"Authorization": f"Bearer {key}"} if key else {}

    def set_health(self, healthy: bool) -> None:
        """Records whether the engine is up, and logs any change."""
        if healthy != self.healthy:
            self.healthy = healthy
            (log.info if healthy else log.error)("backend_up" if healthy else "backend_down", backend=self.url)

    async def profile(self, model: str | None, caller: Headers) -> Profile:
        """Returns the model's profile, after probing the model if it has none yet.

        An old profile is returned at once and renewed in the background. `caller` holds the credential that probes use
        if the backend has none of its own.
        """
        self._forget_if_restarted()
        headers = self.credential or caller
        try:
            name = await self._served_name(model, headers)
            if (known := self._profiles.get(name)) is None:
                return await self._wait_for_probe(name, headers)
        except EngineError as error:
            if error.status not in _KEY_REFUSED:
                raise errors.ProbeFailed(error) from None
            if self.credential:
                raise errors.KeyRefused() from None
            raise
        max_age = _FIRST_RETRY_SECONDS if name in self._renew else self._retry_seconds.get(name, self._max_age)
        if time.monotonic() - known.probed_at > min(max_age, self._max_age):
            self._renew.discard(name)
            known.probed_at = time.monotonic()
            self._start_probe(name, headers)  # nobody waits: the old profile serves until there is a new one
        return known

    async def served_name(self, model: str | None, caller: Headers) -> str:
        """Returns the listed name of the model that would serve `model`, without probing it."""
        self._forget_if_restarted()
        return await self._served_name(model, self.credential or caller)

    async def model_cards(self, headers: Headers) -> list[Json]:
        """Returns the entries of the engine's /v1/models as it sent them."""
        entries = (await self.client.ask("/v1/models", None, headers)).get("data")
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise errors.Malformed("a reply to /v1/models without a list of models")
        return entries

    async def list_models(self, headers: Headers) -> list[str]:
        """Fetches the engine's models into `models`, and returns their names."""
        entries = await self.model_cards(headers)
        self.models = {card.name: card for card in (_model_card(entry, entries) for entry in entries)}
        self._models_stale = False
        return list(self.models)

    def start_check(self) -> asyncio.Task[bool]:
        """Starts a health check unless one is running, and returns the one that runs."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self.check())
        return self._checking

    async def check(self) -> bool:
        """Checks whether the engine is up, and records and returns the result.

        It avoids SGLang's /health, which would generate a token. An engine that asks for a key counts as up if the
        proxy has none for it.
        """
        try:
            async with asyncio.timeout(_READY_SECONDS):
                if any(card.dialect is VLLM for card in self.models.values()):
                    # vLLM's server goes on listing its models when the engine behind it is dead.
                    response = await self.client.open("/health", None, self.credential)
                    body = await self.client.read(response, 1 << 20)
                    if response.status >= 500:  # any other refusal is a gateway's, and says nothing of the engine
                        raise errors.from_reply(response.status, body)
                await self.list_models(self.credential)
            self.set_health(True)
        except errors.OutOfDescriptors:
            return self.healthy
        except (ApiError, TimeoutError) as error:
            self.set_health(isinstance(error, EngineError) and error.status in _KEY_REFUSED and not self.credential)
            if not self.healthy:
                self.client.note_loss()  # behind a gateway, a restart shows only in this way
        self._checked = True
        return self.healthy

    def close(self) -> None:
        """Cancels the probes and the check that are running."""
        if self._checking:
            self._checking.cancel()
        self.cancel_probes()

    def cancel_probes(self) -> None:
        """Cancels the running probes. A request that waits for one starts it again."""
        for running in self._running_probes.values():
            running.task.cancel()

    def forget_profiles(self, is_stale: Callable[[str], bool]) -> None:
        """Forgets the profiles of some models, so that their next requests wait for a new probe."""
        for name in filter(is_stale, {*self._profiles, *self._outdated, *self._running_probes}):
            for known in (self._profiles, self._outdated, self._retry_seconds):
                known.pop(name, None)
            if running := self._running_probes.get(name):
                running.task.cancel()

    def chat_models(self) -> list[str]:
        """Returns the listed models, without those that were seen to refuse chat, such as embedding models."""
        return [name for name in self.models if not (name in self._profiles and self._profiles[name].refuses_chat)]

    async def ask_for_one_token(self, model: str, headers: Headers) -> None:
        """Has the engine generate one token for a plain question, and raises its error if it does not."""
        body = orjson.dumps({**PLAIN, "model": model, "max_tokens": 1})
        await self.client.read(await self.client.generate(CHAT, body, headers), 1 << 20)

    async def shows_progress(self, headers: Headers) -> bool:
        """Whether the engine says that it generates, which it does even if a new request would wait in its queue."""
        if not (path := self.dialect and self.dialect.progress_path):
            return False
        try:
            await self.client.read(await self.client.generate(path, None, headers), 1 << 20)
        except ApiError:
            return False
        return True

    async def is_working(self, model: str, headers: Headers) -> bool:
        """Whether the engine shows progress, or else generates one token."""
        try:
            if not await self.shows_progress(headers):
                await self.ask_for_one_token(model, headers)
        except ApiError as error:
            return error.status == 429  # it is full
        return True

    async def takes_unlisted(self, model: str, headers: Headers) -> bool:
        """Whether the engine serves a name that it does not list, which is tested by asking for one token.

        vLLM may load an adapter on its first use, or may have been told to take any name.
        """
        try:
            await self.ask_for_one_token(model, headers)
            self._takes_any_name = model not in await self.list_models(headers)
        except ApiError:
            return False
        return True

    def _forget_if_restarted(self) -> None:
        """Forgets what was learned of the models if the engine has been unreachable, since it may have restarted.

        A connection that only broke is weaker evidence. The profiles are then renewed, and serve in the meantime.
        """
        if self._losses_seen != self.client.losses:
            self._losses_seen, self._renew = self.client.losses, set(self._profiles)
        if self._outages_seen != self.client.outages:
            self._outages_seen = self.client.outages
            self._outdated.update(self._profiles)
            self._models_stale, self._profiles, self._takes_any_name = True, {}, False
            self.answers.clear()

    async def _served_name(self, model: str | None, headers: Headers) -> str:
        """Returns the listed name of the model that would serve `model`, fetching the list again if need be.

        Profiles are kept under listed names alone, so clients cannot make the cache grow.
        """
        if self._models_stale or (name := self.match(model)) is None:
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
        """Returns the listed model that the engine would use for this name, or None if it would refuse the name.

        The first model is used if no name is given, or if the engine does not check names.
        """
        if model in self.models:
            return model
        for name, card in self.models.items():
            if not model or self._takes_any_name or not (card.dialect or VLLM).checks_model:
                return name
        return None

    async def _wait_for_probe(self, name: str, headers: Headers) -> Profile:
        """Returns the result of the model's probe. Requests share one probe, which goes on if they are cancelled."""
        tries = 0
        while True:
            running, tries = self._start_probe(name, headers), tries + 1
            try:
                await asyncio.wait([running.task])
                if not running.task.cancelled():
                    return running.task.result()
            except EngineError as error:
                if error.status == 429 and name in self._outdated:
                    return self._outdated[name]
                if error.status == 429 and tries < _PROBES_IF_BUSY:
                    continue
                # Another caller's key was refused, which says nothing of ours. So we probe again with ours.
                if error.status not in _KEY_REFUSED or running.headers == headers:
                    raise

    def _start_probe(self, name: str, headers: Headers) -> _RunningProbe:
        """Starts a probe of the model unless one is running, and returns the one that runs."""
        if name not in self._running_probes or self._running_probes[name].task.cancelled():
            task = asyncio.create_task(self._run_probe(name, headers))
            # Reading the exception keeps asyncio from logging it when nobody waits for this probe.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._running_probes[name] = _RunningProbe(task, headers)
        return self._running_probes[name]

    async def _run_probe(self, name: str, headers: Headers) -> Profile:
        """Probes the model, stores its profile, and logs the outcome."""
        try:
            profile = await self._probe(self.client, self.models.get(name) or ModelCard(name, None, None), headers)
        except ApiError as error:
            log.warning("probe_failed", backend=self.url, model=name, status=error.status, error=error.code)
            if error.status == 404:
                self._models_stale = True  # the engine may have come back with another model
            raise
        finally:
            del self._running_probes[name]
        self._store_profile(name, profile)
        self.answers.pop(name, None)
        self._outdated.pop(name, None)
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

    def _store_profile(self, name: str, profile: Profile) -> None:
        """Stores a new profile.

        A provisional one is probed again soon, with a wait that doubles each time. It replaces a complete profile only
        if the next probe is provisional too.
        """
        if not profile.provisional:
            self._retry_seconds.pop(name, None)
            self._profiles[name] = profile
            return
        self._forget_if_restarted()  # a gateway may refuse a route by closing the connection, as a restart does
        if name in self._retry_seconds or name not in self._profiles:
            self._profiles[name] = profile
        self._retry_seconds[name] = 2 * self._retry_seconds.get(name, _FIRST_RETRY_SECONDS / 2)


def _model_card(entry: Json, entries: list[Json]) -> ModelCard:
    """Reads one entry of /v1/models. An adapter's entry has no context length, so it gets that of its parent model."""
    parent = next((each for each in entries if entry.get("parent") and each.get("id") == entry["parent"]), {})
    context = entry.get("max_model_len") or parent.get("max_model_len")
    return ModelCard(
        str(entry.get("id")), dialect_of(entry.get("owned_by")), context if isinstance(context, int) else None
    )
