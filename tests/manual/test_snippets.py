"""The manual's snippets work. Each page's are run in order, in one shell, as a reader would paste them."""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from proxy.config import sources
from proxy.config.catalogue import Catalogue
from tests.manual.pages import PAGES, ROOT
from tests.support.redis_servers import free_port
from tests.support.scripted import Engine

ENGINE_PORTS = {"8000": "vllm", "8001": "vllm", "30000": "sglang"}
PARSERS = {"json": json.loads, "toml": tomllib.loads, "yaml": yaml.safe_load}
OTHER_LANGUAGES = ("sh", "python", "text", "nginx", "ini", "promql")
END_OF_BLOCK = "-- the end of a block --"
PREAMBLE = Path(__file__).with_name("preamble.sh").read_text()
PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=--port ))\d+")


def runs(block):
    return block.language in ("sh", "python") and not block.is_excused


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page([page for page in PAGES if page.blocks])
def test_every_block_is_well_formed_and_every_config_loads(page, tmp_path):
    for block in page.blocks:
        if block.language not in OTHER_LANGUAGES:
            assert PARSERS[block.language](block.code)
        if block.language == "toml" and not block.is_excused:
            (path := tmp_path / "thinkproxy.toml").write_text(block.code)
            keys = {name: name for name in re.findall(r'key_env = "(\w+)"', block.code)}
            Catalogue(sources.load({}, keys, str(path)))


def script_of(page):
    """Returns a page as a script, and the output that each of its commands must have, if the page shows any.

    A config whose first line is a comment with a file's name is saved under that name. A Python block that does not
    import its client goes on from the blocks before it.
    """
    parts, outputs, earlier = [PREAMBLE], [], ""
    for at, block in enumerate(page.blocks):
        if block.language == "toml" and (name := re.match(r"# (\S+\.toml)\n", block.code)):
            parts.append(f"cat > {name[1]} <<'END_OF_FILE'\n{block.code}END_OF_FILE")
        elif block.language == "text" and block.lead.endswith("prints:"):
            assert runs(page.blocks[at - 1])
            outputs[-1] = block.code
        elif runs(block):
            code = block.code
            if block.language == "python":
                earlier = "" if re.search("^from ", code, re.M) else earlier
                quietly = f"import contextlib\nwith contextlib.redirect_stdout(None):\n    exec({earlier!r})\n"
                code, earlier = f"python - <<'END_OF_FILE'\n{quietly}{code}END_OF_FILE", earlier + code
            parts += code, f"echo '{END_OF_BLOCK}'"
            outputs.append(None)
    return "\n".join(parts), outputs


async def run(script, folder, port):
    """Returns a script's output. Whatever it leaves running is ended."""
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HOME": str(folder),
        "THINKPROXY_PORT": str(port),
    }
    with (folder / "output").open("wb") as output, (folder / "errors").open("wb") as errors:
        shell = await asyncio.create_subprocess_exec(
            "bash", "-c", script, cwd=folder, env=variables, stdout=output, stderr=errors, start_new_session=True
        )
    try:
        status = await asyncio.wait_for(shell.wait(), 180)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "output").read_text()
    assert status == 0, printed + (folder / "errors").read_text()
    return printed


@pytest.mark.slow
@each_page([page for page in PAGES if any(map(runs, page.blocks))])
async def test_the_snippets_run_and_print_what_the_page_says(page, tmp_path, redis):
    script, outputs = script_of(page)
    assert set(re.findall(r"://([\w.-]+)", script)) == {"127.0.0.1"}, "a snippet that runs must stay on this machine"
    async with contextlib.AsyncExitStack() as stack:
        ports = {"6379": redis.url.rpartition(":")[2]}
        for port in set(PORT.findall(script)) - ports.keys():
            engine = port in ENGINE_PORTS and await stack.enter_async_context(Engine(ENGINE_PORTS[port], name="MODEL"))
            ports[port] = engine.port if engine else free_port()
        printed = await run(PORT.sub(lambda port: str(ports[port[0]]), script), tmp_path, ports["8080"])
    for expected, actual in zip(outputs, printed.split(END_OF_BLOCK + "\n")[:-1], strict=True):
        if expected is not None:
            assert actual == expected
