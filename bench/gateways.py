"""How each gateway is run: one worker, on its own core, with nothing to reach but the engine."""

import asyncio
import contextlib
import grp
import os
import pwd
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson
import uvloop

from bench import client, install
from bench.plan import MODEL, Plan
from bench.process import GATEWAY_CORE, LOAD_CORE, ROOT, Failed, Process, free_port, running
from bench.verify import Reply, verify

DIRECT = "direct"  # no gateway: the baseline for latency
_OURS = {"PYTHONPATH": str(ROOT)}
_RIVALS = {
    "TOKIO_WORKER_THREADS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_MASTER_KEY": client.KEY,
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "NO_PROXY": "127.0.0.1,localhost",
}
_NGINX = """
user %s %s; daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
events { worker_connections 24000; }
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    client_max_body_size 64m; client_body_buffer_size 64m; keepalive_requests 1000000;
    upstream engine { server 127.0.0.1:%d; keepalive 256; keepalive_requests 1000000; }
    server {
        listen 127.0.0.1:%d backlog=4096;
        location / {
            proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_read_timeout 600s;
        }
    }
}
"""


@dataclass(frozen=True)
class Engine:
    dialect: str
    format: str
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@dataclass(frozen=True)
class Target:
    """A running gateway."""

    name: str
    port: int
    process: Process | None
    engine: Engine

    def verify(self, recording: client.Recording) -> Reply:
        return verify(recording, self.engine.format, splits=self.name == "thinkproxy")

    async def ask(self, plan: Plan, request: bytes = b"") -> client.Recording:
        async with client.connect(self.port) as connection:
            return await connection.send(request or client.chat(plan.body()), plan)


def _thinkproxy(engine: Engine, port: int, folder: Path) -> list[object]:
    return [Path(sys.executable).with_name("thinkproxy"), "serve", "--backend", engine.url, "--port", port]


def _bare(engine: Engine, port: int, folder: Path) -> list[object]:
    return [sys.executable, "-m", "bench.bare", engine.url, port]


def _nginx(engine: Engine, port: int, folder: Path) -> list[object]:
    # Under root it would take a user and a group called nobody, which not every system has.
    user, group = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
    (folder / "nginx.conf").write_text(_NGINX % (user, group, engine.port, port))
    return [install.program("nginx"), "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]


def _router_flags(engine: Engine, port: int) -> list[object]:
    return [
        "--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(),
        "--worker-urls", engine.url, "--policy", "round_robin", "--worker-startup-check-interval", 1,
        "--max-concurrent-requests", 32768, "--log-level", "error",
    ]  # fmt: skip


def _smg(engine: Engine, port: int, folder: Path) -> list[object]:
    own = ["--backend", engine.dialect, "--disable-tokenizer-autoload"]
    return [install.program("smg"), "launch", *_router_flags(engine, port), *own]


def _vllm_router(engine: Engine, port: int, folder: Path) -> list[object]:
    return [install.program("vllm-router"), *_router_flags(engine, port)]


def _litellm(engine: Engine, port: int, folder: Path) -> list[object]:
    backend = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{engine.url}/v1", "api_key": "none"}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": backend}]}
    (folder / "config.yaml").write_bytes(orjson.dumps(config))
    flags = ["--config", folder / "config.yaml", "--host", "127.0.0.1", "--port", port, "--num_workers", 1]
    return [install.program("litellm"), *flags]


COMMANDS: dict[str, Callable[[Engine, int, Path], list[object]]] = {
    "thinkproxy": _thinkproxy,
    "bare": _bare,
    "nginx": _nginx,
    "smg": _smg,
    "vllm-router": _vllm_router,
    "litellm": _litellm,
}


@contextlib.contextmanager
def paced_engine(dialect: str, format: str) -> Iterator[Engine]:
    port = free_port()
    with running([sys.executable, "-m", "bench.engine", dialect, format, port], port, LOAD_CORE, _OURS):
        yield Engine(dialect, format, port)


@contextlib.contextmanager
def gateway(name: str, engine: Engine, redis: bool = False) -> Iterator[Target]:
    """Yields it warm, once it has given right replies."""
    with contextlib.ExitStack() as stack:
        if name == DIRECT:
            target = Target(name, engine.port, None, engine)
        else:
            port, folder = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            command = COMMANDS[name](engine, port, folder)
            if redis:
                command += "--redis", stack.enter_context(_redis())
            env = _OURS if name in ("thinkproxy", "bare") else _RIVALS | stack.enter_context(_dead_end())
            target = Target(name, port, stack.enter_context(running(command, port, GATEWAY_CORE, env)), engine)
            target.process.check_loopback()
        uvloop.run(asyncio.wait_for(_warm(target), 90))
        yield target


@contextlib.contextmanager
def _redis() -> Iterator[str]:
    port = free_port()
    with running([install.redis_server(), "--bind", "127.0.0.1", "--port", port, "--save", ""], port, LOAD_CORE):
        yield f"redis://127.0.0.1:{port}"


@contextlib.contextmanager
def _dead_end() -> Iterator[dict[str, str]]:
    """Sends any download that no setting turned off to a port of ours that refuses it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{closed.getsockname()[1]}")


async def _warm(target: Target) -> None:
    """The routers open their ports before they have found the engine."""
    deadline, right = time.monotonic() + 20, 0
    while right < 10:
        try:
            target.verify(await target.ask(Plan(32)))
            right += 1
        except Failed:
            if right or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)
