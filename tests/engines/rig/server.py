"""Starts and stops one engine on loopback, with the trained model unless `puppets.py` starts it."""

import contextlib
import http.client
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from .cache import engine_python, model_path

SERVED_NAME = "tiny-think"
TOOL_PARSER = {
    "vllm": ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
    "sglang": ["--tool-call-parser", "qwen"],
}
REASONING_PARSER = {
    "vllm": ["--reasoning-parser", "qwen3"],
    "sglang": ["--reasoning-parser", "qwen3"],
}
CPU_FLAGS = {
    "vllm": "--dtype float32 --enforce-eager --max-model-len 512",
    "sglang": "--dtype float32 --device cpu --attention-backend torch_native --disable-overlap-schedule "
    "--sleep-on-idle --context-length 512 --max-total-tokens 8192",
}
START_SECONDS = 600  # a first start also compiles the engine's bytecode


class Engine:
    def __init__(self, name, port, process, log):
        self.name = name
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.process = process
        self.log = log
        self._killed = False

    def kill(self):
        """End the engine and its workers at once, as a crash would."""
        self._signal(signal.SIGKILL)
        self._killed = True
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self, *, front_end):
        """Stops the engine's workers for the length of the block. Without `front_end`, its server still answers."""
        self._signal(signal.SIGSTOP)
        if not front_end:
            os.kill(self.process.pid, signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def log_tail(self, lines=60):
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])

    def _signal(self, number):
        if not self._killed:  # after that, the id may be another group's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def _stop(self):
        try:
            self._signal(signal.SIGTERM)  # a chance to release shared memory
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        finally:
            self.kill()

    def _healthy(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as link:
            try:
                link.request("GET", "/health")
                return link.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while not self._healthy():
            if (status := self.process.poll()) is not None:
                raise RuntimeError(f"{self.name} exited with status {status}:\n{self.log_tail()}")
            if time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} was not ready in {START_SECONDS} s:\n{self.log_tail()}")
            time.sleep(0.1)


def claim_port(port):
    """Fails if the port is taken, since whatever holds it could pass for the engine."""
    with socket.create_server(("127.0.0.1", port or 0)) as probe:
        return probe.getsockname()[1]


def environment(name, scratch, inherited=os.environ):
    env = {"OMP_NUM_THREADS": "1", **inherited}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # without cached bytecode every start takes minutes
    env |= {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "TMPDIR": str(scratch)}
    if name == "vllm":
        return env | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return env | {
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_CPU_ENGINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHDYNAMO_DISABLE": "1",
        # A file store, because torch's TCP store would listen on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
    }


@contextlib.contextmanager
def serve(name, flags=(), env=None, port=None):
    """Runs an engine with the trained model for the length of the block. `flags` and `env` override the rig's own."""
    port = claim_port(port)
    command = [engine_python(name).with_name(name), "serve"]
    command += [model_path()] if name == "vllm" else ["--model-path", model_path()]
    command += ["--served-model-name", SERVED_NAME, "--host", "127.0.0.1", "--port", str(port)]
    command += [*shlex.split(CPU_FLAGS[name]), *flags]
    with tempfile.TemporaryDirectory(prefix=f"{name}-", ignore_cleanup_errors=True) as scratch:
        log = Path(scratch, "engine.log")
        with log.open("wb") as out:
            process = subprocess.Popen(
                command,
                env=environment(name, scratch) | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        engine = Engine(name, port, process, log)
        try:
            engine.wait_until_ready()
            yield engine
        finally:
            engine._stop()
