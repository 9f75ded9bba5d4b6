"""Imports an engine once, and forks a server on each request, since the import is most of a start.

It runs in the engine's environment, as `python -m tests.engines.puppet.fork_server vllm|sglang`. Each line of its
input is a JSON object with a server's `flags`, `env` and `log`, and is answered with the server's process id.
When the input ends, the servers that still run are killed.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import signal
import sys
import traceback
from importlib import import_module

# What a server would otherwise import as it starts.
PRELOADED = {
    "vllm": [
        "vllm.entrypoints.cli.main",
        "vllm.entrypoints.cli.serve",
        "vllm.entrypoints.cli.openai",
        "vllm.entrypoints.cli.benchmark.main",
        "vllm.entrypoints.cli.run_batch",
        "vllm.model_executor.layers.quantization.mxfp4",
        "vllm.model_executor.models.config",
        "vllm.parser.harmony",
        "vllm.renderers.hf",
        "vllm.tokenizers.mistral",
        "vllm.v1.core.sched.scheduler",
        "vllm.v1.engine.async_llm",
        "vllm.v1.engine.core",
        "xgrammar",
    ],
    "sglang": [
        "sglang.launch_server",
        "sglang.srt.entrypoints.http_server",
        "sglang.srt.managers.tp_worker",
        "xgrammar",
    ],
}


def preload(engine):
    """Imports the modules in `PRELOADED`, except those that an old release does not have yet."""
    for module in PRELOADED[engine]:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):  # what is missing is something that the module needs
                raise


def run_vllm(flags):
    sys.argv = ["vllm", "serve", *flags]
    import_module("vllm.entrypoints.cli.main").main()


def run_sglang(flags):
    # SGLang asks for spawned workers, and each of those would import everything again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    launcher = import_module("sglang.launch_server")
    launcher.run_server(launcher.prepare_server_args(flags))


def become_server(engine, flags, env, log):
    """Runs the server in a process group of its own. It never returns."""
    try:
        os.setsid()
        with open(os.devnull) as nothing, open(log, "a") as output:
            os.dup2(nothing.fileno(), sys.stdin.fileno())
            os.dup2(output.fileno(), sys.stdout.fileno())
            os.dup2(output.fileno(), sys.stderr.fileno())
        os.environ.update(env)
        {"vllm": run_vllm, "sglang": run_sglang}[engine](flags)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(engine):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the engines log to both
    preload(engine)
    gc.freeze()  # so that a server's collections do not copy every page that it shares
    servers = []  # none is waited for, so that no id can pass to another process before the end
    try:
        for line in sys.stdin:
            if (pid := os.fork()) == 0:
                answers.close()
                become_server(engine, **json.loads(line))
            servers.append(pid)
            print(pid, file=answers, flush=True)
    finally:
        for pid in servers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
    os._exit(0)  # unloading the engine would take seconds


if __name__ == "__main__":
    main(sys.argv[1])
