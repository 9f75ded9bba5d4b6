"""Runs an agent in network, mount and process namespaces of its own, with none of this machine's environment.

Its root folder is temporary. Of this machine it holds only the system's programs and the agent's package, read-only.
Its network is loopback alone, where one port leads through a Unix socket to the proxy.
"""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from tests.engines.rig.cache import ROOT

from .inside import PORT
from .relay import connect_to, join

# As the agent sees them.
PROXY_URL, HOME, WORK = f"http://127.0.0.1:{PORT}", "/home/agent", "/work"
PATH = {"PATH": "/usr/bin:/bin"}
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child"]
AS_ROOT = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
RUN_SECONDS = 240


@dataclass
class Ended:
    status: int
    output: str
    errors: str
    interfaces: list  # of the agent's network


class Isolation:
    def __init__(self, folder):
        self.folder = folder
        for name in (HOME, WORK, "/tmp", "/dev", "/proc"):
            self.path(name).mkdir(parents=True)
        self.write("/etc/passwd", f"agent:x:0:0::{HOME}:/bin/sh\n")

    def path(self, name):
        """Gives the path here of what the agent knows by this absolute name."""
        return self.folder / "root" / name.removeprefix("/")

    def write(self, name, text):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_text(text, encoding="utf-8")

    async def run(self, release, arguments, variables):
        """Runs an agent to its end. Its files stay, so a later run can resume the conversation."""
        launch = {
            "package": str(await asyncio.to_thread(release.folder)),
            "command": [f"/agent/{release.program}", *arguments],
            "environment": PATH | {"HOME": HOME} | variables,
            "working_folder": WORK,
        }
        (self.folder / "launch.json").write_text(json.dumps(launch))
        command = [*UNSHARE, *AS_ROOT, sys.executable, "-m", f"{__package__}.inside", self.folder]
        process = await asyncio.create_subprocess_exec(
            *command, env=PATH, cwd=ROOT, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
        streams = asyncio.gather(process.stdout.read(), process.stderr.read())
        try:
            await asyncio.wait([streams], timeout=RUN_SECONDS)
        finally:
            if not streams.done():
                process.kill()
        output, errors = (data.decode(errors="replace") for data in await streams)
        interfaces = self.folder / "interfaces.json"
        assert interfaces.exists(), f"The namespaces could not be made: {errors}"
        return Ended(await process.wait(), output, errors, json.loads(interfaces.read_text()))


@contextlib.asynccontextmanager
async def isolated(proxy_url):
    """Gives an `Isolation` whose `PROXY_URL` leads to this proxy."""

    async def to_proxy(*near):
        await join(near, lambda: connect_to(proxy_url))

    with tempfile.TemporaryDirectory(prefix="agent-") as folder:
        bridge = await asyncio.start_unix_server(to_proxy, Path(folder, "proxy.sock"))
        with contextlib.closing(bridge):
            yield Isolation(Path(folder))
