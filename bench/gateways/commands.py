"""Gives the command and the environment of each gateway. Each has one worker, and can reach only the engine."""

import grp
import os
import pwd
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import orjson

from bench.gateways import install
from bench.load import client
from bench.load.plan import MODEL
from bench.process import ROOT, free_port

THINKPROXY = "thinkproxy"
BARE = "bare"
DIRECT = "direct"  # The client talks to the engine itself. This run's latency is subtracted from each gateway's.

# The other projects' gateways get one thread, and send no telemetry and download nothing.
THIRD_PARTY_ENV = {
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
class Gateway:
    """A gateway to measure."""

    name: str  # The report shows this name.
    kind: str  # This is DIRECT or a key of COMMANDS. All checkouts of thinkproxy have the same kind.
    checkout: Path = ROOT  # thinkproxy is imported from this folder.

    @property
    def third_party(self) -> bool:
        """Whether it is another project's program."""
        return self.kind not in (THINKPROXY, BARE, DIRECT)


@dataclass(frozen=True)
class Engine:
    """A running paced engine, with the dialect and the format of thinking that it plays."""

    dialect: str
    format: str
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@dataclass(frozen=True)
class Launch:
    """What a gateway's command is made from."""

    gateway: Gateway
    engine: Engine
    port: int
    folder: Path  # The command may keep its files in this temporary folder.


def _thinkproxy(launch: Launch) -> list[object]:
    # -P keeps the script's own folder off the module path.
    script = [sys.executable, "-P", Path(__file__).with_name("checkout.py"), launch.gateway.checkout]
    return [*script, "serve", "--backend", launch.engine.url, "--port", launch.port]


def _bare(launch: Launch) -> list[object]:
    return [sys.executable, "-m", "bench.gateways.bare", launch.engine.url, launch.port]


def _nginx(launch: Launch) -> list[object]:
    # The config names our user and group. As root, nginx would look for ones called nobody, which some systems lack.
    user, group = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
    config = launch.folder / "nginx.conf"
    config.write_text(_NGINX % (user, group, launch.engine.port, launch.port))
    return [install.program("nginx"), "-p", launch.folder, "-c", config, "-e", "stderr"]


def _router_flags(launch: Launch) -> list[object]:
    """Returns the flags that smg and vllm-router share."""
    return [
        "--host", "127.0.0.1", "--port", launch.port,
        "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(),
        "--worker-urls", launch.engine.url, "--policy", "round_robin", "--worker-startup-check-interval", 1,
        "--max-concurrent-requests", 32768, "--log-level", "error",
    ]  # fmt: skip


def _smg(launch: Launch) -> list[object]:
    own = ["--backend", launch.engine.dialect, "--disable-tokenizer-autoload"]
    return [install.program("smg"), "launch", *_router_flags(launch), *own]


def _vllm_router(launch: Launch) -> list[object]:
    return [install.program("vllm-router"), *_router_flags(launch)]


def _litellm(launch: Launch) -> list[object]:
    backend = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{launch.engine.url}/v1", "api_key": "none"}
    config = launch.folder / "config.yaml"
    config.write_bytes(orjson.dumps({"model_list": [{"model_name": MODEL, "litellm_params": backend}]}))
    flags = ["--config", config, "--host", "127.0.0.1", "--port", launch.port, "--num_workers", 1]
    return [install.program("litellm"), *flags]


COMMANDS: dict[str, Callable[[Launch], list[object]]] = {
    THINKPROXY: _thinkproxy,
    BARE: _bare,
    "nginx": _nginx,
    "smg": _smg,
    "vllm-router": _vllm_router,
    "litellm": _litellm,
}
