"""`thinkproxy check`: what the proxy finds on each model, and one generation through the real thing."""

import aiohttp

from backends.backend import Backend
from backends.profile import Profile
from backends.samples import QUESTION
from middleware.errors import ApiError
from middleware.events import Json
from proxy import findings, server
from proxy.app import create_app
from proxy.catalogue import built_in
from proxy.service import SERVICE
from proxy.settings import BackendAddress, Settings

_TOKENS = 256
_SHOWN = 300
_STATES = {"opened": "thinking", "thinking": "thinking", "start": "undecided", "header": "header"}


async def examine(settings: Settings) -> Json:
    backends = [await _backend(settings, address) for address in settings.backends]
    parts = [*backends, *(model for backend in backends for model in backend["models"])]
    return {"ok": not any(part["problems"] for part in parts), "backends": backends}


async def _backend(settings: Settings, address: BackendAddress) -> Json:
    plain = {"backends": (address,), "api_key": (), "redis": None, "workers": 1, "reasoning_field": "reasoning_content"}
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
    try:
        profile = await backend.profile(name, {})
    except ApiError as error:
        return {"model": name, "problems": [findings.failure(error)], "limits": []}
    switch = profile.switch
    report = {
        "model": name,
        "engine": profile.wire.dialect.name,
        "version": await _version(backend, profile),
        "format": profile.format_name,
        "format_from": profile.grounds,
        "marker_ids": profile.token_ids,
        "starting_state": _STATES.get(profile.default_state or "start", "answer") if profile.format else "answer",
        "switch": switch and {"name": switch.name or "message", "on": switch.on, "off": switch.off},
        "history_field": profile.history_field,
        "evidence": profile.evidence.value,
        "limits": list(findings.limits(profile)),
    }
    try:
        report["sample"] = sample = await _sample(backend, profile, proxy)
    except ApiError as error:
        found = [findings.failure(error)]
    else:
        found = [] if profile.unsplit else list(findings.sample_problems(sample, built_in()))
    report["problems"] = [*findings.problems(profile), *found]
    return report


async def _version(backend: Backend, profile: Profile) -> str | None:
    try:
        info = await backend.client.ask(profile.wire.dialect.version_path, None, backend.credential)
    except ApiError:
        return None
    return str(info["version"]) if "version" in info else None  # nothing else: old SGLang lists its keys here


async def _sample(backend: Backend, profile: Profile, proxy: str) -> Json:
    body: Json = {"model": profile.model, "messages": [QUESTION], "max_tokens": _TOKENS, "temperature": 0}
    if profile.switch:
        body = profile.switch.set(body, True)
    async with (
        aiohttp.ClientSession(headers=backend.credential, timeout=aiohttp.ClientTimeout()) as session,
        session.post(f"{proxy}/v1/chat/completions", json=body) as response,
    ):
        reply = await response.json()
    if response.status != 200:
        raise ApiError(response.status, "sample_failed", f"The sample failed: {reply['error']['message']}")
    choice, usage = reply["choices"][0], reply["usage"]
    return {
        "question": QUESTION["content"],
        "reasoning_content": choice["message"].get("reasoning_content") or "",
        "content": choice["message"]["content"] or "",
        "finish_reason": choice["finish_reason"],
        "reasoning_tokens": usage["completion_tokens_details"]["reasoning_tokens"],
        "completion_tokens": usage["completion_tokens"],
    }


def describe(report: Json) -> str:
    lines = []
    for backend in report["backends"]:
        lines += [backend["url"], *_findings("PROBLEM", backend["problems"])]
        for model in backend["models"]:
            lines += ["", f"  {model['model']}", *(f"    {name:16}{value}" for name, value in _rows(model))]
            lines += _findings("limit", model["limits"]) + _findings("PROBLEM", model["problems"])
        lines.append("")
    return "\n".join([*lines, "No problems." if report["ok"] else "There are problems."])


def _rows(model: Json) -> list[tuple[str, str]]:
    if "engine" not in model:
        return []
    switch = model["switch"]
    rows = [
        ("engine", f"{model['engine']} {model['version'] or '(version unknown)'}"),
        ("format", f"{model['format']}, from {model['format_from']}"),
        ("marker ids", "  ".join(f"{tag} {token}" for tag, token in model["marker_ids"].items()) or "none"),
        ("starting state", model["starting_state"]),
        ("switch", f"{switch['name']}: on {switch['on']!r}, off {switch['off']!r}" if switch else "none"),
        ("history field", model["history_field"] or "none"),
        ("evidence", model["evidence"]),
    ]
    if sample := model.get("sample"):
        counts = f"{sample['reasoning_tokens']} of {sample['completion_tokens']} are thinking"
        rows += [
            ("question", repr(sample["question"])),
            ("thinking", repr(sample["reasoning_content"][:_SHOWN])),
            ("answer", repr(sample["content"][:_SHOWN])),
            ("tokens", f"{counts}; finish reason {sample['finish_reason']}"),
        ]
    return rows


def _findings(label: str, found: list[Json]) -> list[str]:
    return [line for each in found for line in (f"    {label:16}{each['what']}", f"    {'':16}{each['fix']}")]
