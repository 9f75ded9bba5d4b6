"""The first process in an agent's namespaces. It gives the agent a root folder and a way to the proxy, and runs it.

Its one argument is the folder that `isolation.py` has prepared. When it ends, so does all that the agent started.
"""

import asyncio
import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

from .relay import join

PORT = 8080  # free, since the network namespace is new
PROGRAMS = ("usr", "bin", "lib", "lib64")  # for the shell that an agent's tools use
DEVICES = ("null", "zero", "random", "urandom")
SET_INTERFACE_FLAGS, INTERFACE_UP = 0x8914, 1


def start_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))


def mount(target, *arguments):
    subprocess.run(["mount", "--no-mtab", *arguments, target], check=True)


def fill_root(root, package):
    """Adds the agent's package, the system's programs and a few devices to its root folder."""
    folders = {"agent": Path(package)} | {name: Path("/", name) for name in PROGRAMS}
    for name, source in folders.items():
        if source.exists():
            (root / name).mkdir(exist_ok=True)
            mount(root / name, "--bind", "--read-only", source)
    for name in DEVICES:
        (root / "dev" / name).touch()
        mount(root / "dev" / name, "--bind", f"/dev/{name}")
    mount(root / "proc", "--types", "proc", "proc")


async def run(folder, command, environment, working_folder):
    async def to_proxy(*near):
        await join(near, lambda: asyncio.open_unix_connection(folder / "proxy.sock"))

    await asyncio.start_server(to_proxy, "127.0.0.1", PORT)
    enter = ["unshare", "--root", folder / "root", "--wd", working_folder]
    agent = await asyncio.create_subprocess_exec(*enter, *command, env=environment)
    return await agent.wait()


def main():
    folder = Path(sys.argv[1])
    launch = json.loads((folder / "launch.json").read_text())
    interfaces = [name for _, name in socket.if_nameindex()]
    (folder / "interfaces.json").write_text(json.dumps(interfaces))
    if interfaces != ["lo"]:
        sys.exit(f"The agent was not started, because its network has more than loopback: {interfaces}")
    start_loopback()
    fill_root(folder / "root", launch.pop("package"))
    sys.exit(asyncio.run(run(folder, **launch)))


if __name__ == "__main__":
    main()
