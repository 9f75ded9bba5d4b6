"""Runs the `thinkproxy` command of an earlier release, or today's, as a process."""

import asyncio
import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.harness import COMMAND, connected, until

# The commits of the releases that today's code must stay compatible with.
RELEASES = ["5e0a671e3d06c8688133aa51dae22bf84a348cd8"]

ROOT = Path(__file__).parents[2]

# Today's code is importable too, under the same names, so the script checks where its modules came from.
_LAUNCHER = """
import sys

sys.dont_write_bytecode = False  # the folder is temporary, and several processes start from it
from {module} import {function}

for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in {packages!r}:
        assert module.__file__.startswith({folder!r}), f"{{name}} is not the release's: {{module.__file__}}"
sys.exit({function}())
"""

# Starting Python and importing the proxy costs more than most commands do, so several share one process.
_SEVERAL_COMMANDS = """
import contextlib, io, json, os, runpy, sys

script, commands, results = sys.argv[1], json.loads(sys.argv[2]), []
sys.path[0] = os.path.dirname(script)
for arguments in commands:
    sys.argv = [script, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as stop:
            results.append([stop.code or 0, output.getvalue()])
print(json.dumps(results))
"""


@dataclass
class Version:
    """One version of the product, known by the Python script that is its command."""

    script: str

    @contextlib.asynccontextmanager
    async def serve(self, *flags):
        """Runs `thinkproxy serve`, and yields a client that also has the `process`, and its log as `lines`."""
        process = await _python(self.script, "serve", "--port", "0", *flags, stderr=subprocess.PIPE)
        lines = []

        async def collect():
            async for line in process.stderr:
                lines.append(json.loads(line) if line.startswith(b"{") else {"event": line.decode()})

        def urls():
            return [line["url"] for line in lines if line["event"] == "listening"]

        collector = asyncio.create_task(collect())
        try:
            await until(lambda: collector.done() or urls(), 60)
            assert urls(), "".join(line["event"] for line in lines)
            async with connected(urls()[0]) as client:
                client.process, client.lines = process, lines
                yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            await collector
        assert [line for line in lines if line["event"] == "internal_error"] == []

    async def run(self, *commands):
        """Returns the exit status and the output of each command, which is a list of arguments."""
        process = await _python("-c", _SEVERAL_COMMANDS, self.script, json.dumps(commands), stdout=subprocess.PIPE)
        output, _ = await process.communicate()
        assert process.returncode == 0
        return json.loads(output)


TODAY = Version(COMMAND)


def install(commit, folder):
    """Unpacks a release from this repository's history into the folder, and returns it as a `Version`."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        advice = "These tests need a clone with its history. In a shallow one, run `git fetch --unshallow`."
        pytest.fail(f"Git cannot read the release {commit}. {advice}\n{archive.stderr.decode()}", pytrace=False)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python before 3.11.4 has no filters
        files.extractall(folder)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    module, function = project["project"]["scripts"]["thinkproxy"].split(":")
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    # Python searches a script's own folder first, which is how the release's packages win over today's.
    script = folder / "thinkproxy"
    script.write_text(_LAUNCHER.format(module=module, function=function, packages=packages, folder=str(folder)))
    return Version(str(script))


def _python(*arguments, **pipes):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("THINKPROXY_")}
    return asyncio.create_subprocess_exec(sys.executable, *arguments, env=environment, **pipes)


async def side_by_side(stack, release, *flags):
    """Starts the release and today's code with the same flags, and returns their clients in that order."""
    return [await stack.enter_async_context(version.serve(*flags)) for version in (release, TODAY)]


async def request_line(client, request_id):
    """Waits for the log line of a request, and returns it."""

    def found():
        return [line for line in client.lines if line["event"] == "request" and line["request_id"] == request_id]

    await until(found)
    return found()[0]
