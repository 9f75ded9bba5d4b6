"""Starts an engine's servers as forks of one process that has imported it already."""

import json
import os
import select
import subprocess
import tempfile
import threading
from pathlib import Path

from .cache import ROOT, engine_python, old_engine_python
from .server import environment

PLUGIN_ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests/engines/puppet/entry_points'}",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_PLUGINS": "puppet",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "tests.engines.puppet.sglang_models",
}


class ForkServer:
    """Our side of `puppet/fork_server.py`. `env` is in force while the engine is imported."""

    def __init__(self, name, env=None, old=False):
        python = old_engine_python(name) if old else engine_python(name)
        self.name = name
        self._lock = threading.Lock()
        self._scratch = tempfile.TemporaryDirectory(prefix=f"{name}-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "import.log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-m", "tests.engines.puppet.fork_server", name],
                env=environment(name, self._scratch.name) | PLUGIN_ENVIRONMENT | (env or {}),
                cwd=self._scratch.name,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def start(self, flags, env, log):
        with self._lock:
            print(json.dumps({"flags": flags, "env": env, "log": str(log)}), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self.name} could not be imported:\n{self._log.read_text(errors='replace')}")
        return ForkedProcess(int(answer))

    def close(self):
        self._process.communicate()
        self._scratch.cleanup()


class ForkedProcess:
    """The part of `subprocess.Popen` that the rig uses, for a process that is not our own child."""

    def __init__(self, pid):
        self.pid = pid

    def poll(self):
        return "unknown" if self._has_ended(0) else None  # only its parent could learn the status

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def _has_ended(self, timeout):
        with os.fdopen(os.pidfd_open(self.pid)) as handle:
            return bool(select.select([handle], [], [], timeout)[0])
