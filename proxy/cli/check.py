"""Implements `thinkproxy check`, which reports what the proxy finds on each model and how a few requests go."""

import aiohttp

from backends import discovery
from backends.backend import Backend
from backends.probe import findings
from backends.profile import Profile
from middleware.errors import ApiError
from middleware.formats.table import StateName
from middleware.types import Json
from proxy.cli import text
from proxy.cli.config import applied_to
from proxy.cli.sampling import BUDGET, Sampler
from proxy.config import review, shown
from proxy.config.settings import BackendAddress, Settings
from proxy.http import server
from proxy.http.app import create_app
from proxy.service import SERVICE
from state.redis.connection import Connection

_SHOWN = 300  # the most characters of a sample's text that are printed
_REDIS_FIX = "Check that it runs at this address, takes writes, and lets this user run scripts."
_REDIS_FIXES = {
    "AuthenticationError": "Check the user and the password in `redis`.",
    "OutOfMemoryError": "It is full. Raise its `maxmemory`, or lower `state_ttl`.",
    "TimeoutError": "Check its address and its load, or raise `redis_timeout`.",
}
_STATE_MEANINGS = {
    "thinking": "the prompt opens the thinking",
    "undecided": "the model may think or answer at once",
    "answer": "the model answers at once",
    "header": "the model first names the kind of its message",
}
_EVIDENCE_MEANINGS = {
    "ids": "the proxy finds the markers by their token ids",
    "counts": "the proxy finds the markers by their text and by token counts",
    "engine": "the engine's reasoning parser finds the markers",
    "text": "the proxy finds the markers by their text alone",
}
_STATES = {
    StateName.OPENED: "thinking",
    StateName.THINKING: "thinking",
    StateName.START: "undecided",
    StateName.HEADER: "header",
}


async def examine(settings: Settings) -> Json:
    """Returns the report on every backend, on Redis and on the config, as `--json` prints it."""
    backends = [report for address in settings.backends for report in await _backends_at(settings, address)]
    models = [model for backend in backends for model in backend["models"]]
    for model in models:
        model["policy"] = applied_to(settings, model["model"])
    redis, config = await _redis(settings), _config(settings, backends)
    parts = [*backends, *models, config, *([redis] if redis else [])]
    return {"ok": not any(part["problems"] for part in parts), "backends": backends, "redis": redis, "config": config}


def _config(settings: Settings, backends: list[Json]) -> Json:
    """Returns the report on the config's entries. Only if every backend lists its models can one match nothing."""
    problems, warnings = list(review.problems(settings)), list(review.warnings(settings))
    if all(backend["models"] for backend in backends):
        served = list(dict.fromkeys(model["model"] for backend in backends for model in backend["models"]))
        problems += review.unmatched(settings, served)
        warnings += review.outranked(settings, served)
    return {"problems": problems, "warnings": warnings}


async def _redis(settings: Settings) -> Json | None:
    """Returns the report on Redis, to which it connects as `serve` does, or None if there is no Redis."""
    if not settings.redis:
        return None
    connection = Connection(settings.redis, settings.redis_timeout, lambda: None)
    await connection.start()
    problems = []
    if not connection.available:
        what = f"Redis cannot be used ({connection.last_outage}), so nothing would be stored or shared."
        problems.append(findings.finding(what, _REDIS_FIXES.get(connection.last_outage, _REDIS_FIX)))
    await connection.close()
    return {"url": shown.redis_url(settings.redis), "problems": problems}


async def _backends_at(settings: Settings, address: BackendAddress) -> list[Json]:
    """Returns the report on each engine that a configured URL stands for, or on a name that has no address."""
    try:
        urls = await discovery.look_up(address.url) if discovery.is_name(address.url) else [address.url]
    except discovery.LookupFailed as error:
        problem = findings.finding(
            f"The name has no address: {error}.", "Correct it, or wait until an engine is ready."
        )
        return [{"url": address.url, "problems": [problem], "models": []}]
    others = {each.url for each in settings.backends if each is not address}  # these get a report under their own key
    return [await _backend(settings, address.model_copy(update={"url": url})) for url in urls if url not in others]


async def _backend(settings: Settings, address: BackendAddress) -> Json:
    """Returns the report on one backend, from a temporary proxy on loopback that has only that backend."""
    plain = {
        "backends": (address,),
        "api_key": (),
        "callers": (),
        "aliases": (),
        "redis": None,
        "workers": 1,
        "reasoning_field": "reasoning_content",
    }
    app = create_app(settings.model_copy(update=plain))
    async with server.listening(app, "127.0.0.1", 0) as url:
        backend = app[SERVICE].pool.backends[0]
        report: Json = {"url": address.url, "problems": [], "models": []}
        try:
            names = await backend.list_models(backend.credential)
        except ApiError as error:
            return {**report, "problems": [findings.failure(error)]}
        if not names:
            report["problems"].append(findings.finding("The engine lists no model.", "Wait until it has loaded one."))
        report["models"] = [await _model(backend, name, url) for name in names]
        return report


async def _model(backend: Backend, name: str, proxy: str) -> Json:
    """Returns the report on one model: its profile, and sample requests through the proxy at the URL `proxy`."""
    try:
        profile = await backend.profile(name, {})
    except ApiError as error:
        return {"model": name, "problems": [findings.failure(error)], "limits": []}
    if profile.refuses_chat:
        return {"model": name, "problems": [], "limits": list(findings.limits(profile))}
    switch = profile.switch
    report = {
        "model": name,
        "engine": profile.capabilities.dialect.name,
        "version": await _version(backend, profile),
        "format": profile.format_name,
        "format_from": profile.grounds,
        "marker_ids": profile.token_ids,
        "starting_state": _STATES.get(profile.default_state or StateName.START, "answer")
        if profile.format
        else "answer",
        "switch": switch and {"name": switch.name or "message", "on": switch.on, "off": switch.off},
        "efforts": profile.efforts.levels if profile.efforts.distinct else [],
        "history_field": profile.history_field,
        "evidence": profile.evidence.value,
        "tool_syntax": profile.own_calls.syntax and profile.own_calls.syntax.name,
        "tool_syntax_from": profile.own_calls.grounds,
    }
    async with aiohttp.ClientSession(headers=backend.credential, timeout=aiohttp.ClientTimeout()) as session:
        sampler = Sampler(session, proxy, profile)
        await sampler.run()
    return {
        **report,
        **sampler.samples,
        "limits": [*findings.limits(profile), *sampler.limits],
        "problems": [*findings.problems(profile), *sampler.problems],
    }


async def _version(backend: Backend, profile: Profile) -> str | None:
    """Returns the engine's version, or None if it does not give one."""
    try:
        info = await backend.client.ask(profile.capabilities.dialect.version_path, None, backend.credential)
    except ApiError:
        return None
    # Nothing else is taken from the reply, because old releases of SGLang list their keys in it.
    return str(info["version"]) if "version" in info else None


def describe(report: Json) -> str:
    """Returns a report as text for a terminal."""
    lines = []
    for backend in report["backends"]:
        lines += [backend["url"], *text.findings("PROBLEM", backend["problems"])]
        for model in backend["models"]:
            lines += ["", f"  {model['model']}", *text.rows([*_rows(model), ("settings", _policy(model["policy"]))])]
            lines += text.findings("limit", model["limits"]) + text.findings("PROBLEM", model["problems"])
        lines.append("")
    if redis := report["redis"]:
        lines += [redis["url"], *(text.findings("PROBLEM", redis["problems"]) or ["    Redis takes writes."]), ""]
    config = report["config"]
    if found := text.findings("warning", config["warnings"]) + text.findings("PROBLEM", config["problems"]):
        lines += ["The config", *found, ""]
    limits = [limit for backend in report["backends"] for model in backend["models"] for limit in model["limits"]]
    return "\n".join([*lines, text.verdict(report, limits + config["warnings"])])


def _policy(policy: Json) -> str:
    """Returns what applies to a model, on one line."""
    values = ", ".join(f"{name} {text.value(value)}" for name, value in policy.items() if name != "entry")
    return f"{values}; from {policy['entry'] or 'the general settings'}"


def _shortened(sample: str) -> str:
    return sample if len(sample) <= _SHOWN else f"{sample[:_SHOWN]} [and {len(sample) - _SHOWN} more characters]"


def _switch(switch: Json | None) -> str:
    """Returns how the model's thinking is turned on and off, in words."""
    if switch is None:
        return "none"
    off = "no value turns it off" if switch["off"] is None else f"{text.value(switch['off'])} turns it off"
    return f"{switch['name']}: {text.value(switch['on'])} turns thinking on, and {off}"


def _rows(model: Json) -> list[tuple[str, str]]:
    """Returns the labels and values that are shown for a model. There are none if it has no usable profile."""
    if "engine" not in model:
        return []
    syntax, grounds, field = model["tool_syntax"], model["tool_syntax_from"], model["history_field"]
    rows = [
        ("engine", f"{model['engine']} {model['version'] or '(version unknown)'}"),
        ("format", f"{model['format']}, from {model['format_from']}"),
        ("marker ids", "  ".join(f"{tag} {token}" for tag, token in model["marker_ids"].items()) or "none"),
        ("starting state", f"{model['starting_state']}: {_STATE_MEANINGS[model['starting_state']]}"),
        ("switch", _switch(model["switch"])),
        ("efforts", ", ".join(model["efforts"]) or "none: reasoning_effort does not change the prompt"),
        ("history field", f"{field}: the template reads earlier thinking from it" if field else "none"),
        ("evidence", f"{model['evidence']}: {_EVIDENCE_MEANINGS[model['evidence']]}"),
        ("tool syntax", f"{syntax}, from {grounds}" if syntax else f"none, since {grounds}"),
    ]
    if sample := model.get("sample"):
        counts = f"{sample['reasoning_tokens']} of {sample['completion_tokens']} are thinking"
        rows += [
            ("question", repr(sample["question"])),
            ("thinking", repr(_shortened(sample["reasoning_content"]))),
            ("answer", repr(_shortened(sample["content"]))),
            ("tokens", f"{counts}; finish reason {sample['finish_reason']}"),
        ]
    if sample := model.get("budget_sample"):
        answer = _shortened(sample["content"])
        rows.append(
            ("budget trial", f"{sample['reasoning_tokens']} of {BUDGET} tokens were used; the answer is {answer!r}")
        )
    if sample := model.get("tool_sample"):
        calls = ", ".join(f"{call['name']}({_shortened(call['arguments'])})" for call in sample["tool_calls"])
        rows.append(("tool call", calls or "none"))
    return rows
