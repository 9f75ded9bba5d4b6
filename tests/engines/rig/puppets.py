"""Starts and stops one engine that serves the puppet."""

import atexit
import contextlib
import functools
import os
import tempfile
from pathlib import Path

from tests.engines.puppet.families import FAMILIES
from tests.engines.puppet.folder import cached_packages, cached_tokenizer, write_model
from tests.engines.puppet.scripts import Script, ScriptFolder

from .cache import cache_folder, engine_python
from .forks import PLUGIN_ENVIRONMENT, ForkServer
from .server import SERVED_NAME, Engine, claim_port, environment

FLAGS = {
    "vllm": "{folder} --enforce-eager --max-model-len {context} --max-num-batched-tokens {context}",
    "sglang": "--model-path {folder} --load-format dummy --device cpu --attention-backend torch_native "
    "--disable-overlap-schedule --disable-radix-cache --sleep-on-idle --skip-server-warmup "
    "--context-length {context} --max-total-tokens {pool} --max-running-requests 64",
}
# The old SGLang's default grammar backend has no code that applies a mask on a CPU.
OLD_FLAGS = {"vllm": [], "sglang": ["--grammar-backend", "llguidance"]}


class PuppetEngine(Engine):
    def __init__(self, name, port, process, log, family, folder):
        super().__init__(name, port, process, log)
        self.family, self.folder = family, folder
        self._scripts = ScriptFolder(folder)

    def script(self, **fields):
        """Adds a `Script`, and gives a tag for it. A request uses it if that is the last tag in its prompt."""
        return self._scripts.add(Script(**fields))

    def transcripts(self, tag="script:default"):
        """Gives a `Transcript` for each request that has reached the model with this tag, oldest first."""
        return self._scripts.transcripts(tag)


@functools.cache
def shared_fork_server(name, old):
    server = ForkServer(name, old=old)
    atexit.register(server.close)
    return server


def parser_flags(name, settings, tool_parser, reasoning_parser):
    flags = []
    if tool_parser and "tool_parser" in settings:
        flags += ["--tool-call-parser", settings["tool_parser"]]
        flags += ["--enable-auto-tool-choice"] if name == "vllm" else []
    if reasoning_parser:
        flags += ["--reasoning-parser", settings["reasoning_parser"]]
    return flags


@contextlib.contextmanager
def serve_puppet(
    name,
    family="qwen3",
    *,
    old=False,
    tool_parser=True,
    reasoning_parser=False,
    flags=(),
    env=None,
    files=None,
    context=8192,
    step_seconds=0.002,
    port=None,
):
    """Runs an engine for the length of the block. `family` is a `Family`, or the name of one.

    `flags` come after the rig's own. `files` changes the model's folder: by file name, it has keys to set in a JSON
    file, or the whole text of a file. With `env`, the engine is imported anew, so the start is slower.
    With `old`, it is the release that `OLD_RELEASES` names, which has parsers for only the older families.
    """
    family = FAMILIES[family] if isinstance(family, str) else family
    if (settings := family.on(name)) is None:
        raise ValueError(f"The puppet does not play {family.name} on {name}.")
    if packages := settings.get("packages"):
        installed = cached_packages(packages, cache_folder() / "packages", engine_python(name))
        env = {"PYTHONPATH": f"{PLUGIN_ENVIRONMENT['PYTHONPATH']}{os.pathsep}{installed}", **(env or {})}
    with contextlib.ExitStack() as stack:
        if env:
            forks = stack.enter_context(contextlib.closing(ForkServer(name, env, old)))
        else:
            forks = shared_fork_server(name, old)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{name}-", ignore_cleanup_errors=True)))
        folder, log, port = scratch / "model", scratch / "engine.log", claim_port(port)
        tokenizer = cached_tokenizer(family, cache_folder() / "tokenizers", engine_python("vllm"))
        write_model(folder, family, name, tokenizer, step_seconds, files or {})

        command = [word.format(folder=folder, context=context, pool=32 * context) for word in FLAGS[name].split()]
        command += ["--served-model-name", SERVED_NAME, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--dtype", "float32", *settings.get("flags", []), *(OLD_FLAGS[name] if old else [])]
        command += [*parser_flags(name, settings, tool_parser, reasoning_parser), *flags]
        log.touch()
        own_env = environment(name, scratch, inherited={}) | {"PUPPET_FOLDER": str(folder)} | (env or {})
        engine = PuppetEngine(name, port, forks.start(command, own_env, log), log, family, folder)
        stack.callback(engine.kill)
        engine.wait_until_ready()
        yield engine
