"""A client for resumable streams of Responses and Messages. The example in `examples/resume.py` speaks only Chat."""

import asyncio
import contextlib
import itertools

import aiohttp

from examples.resume import RECONNECT
from tests.support.apis.result import named_event


async def follow(session, replicas, api, body, headers):
    """Yields the lines of each SSE event once, without its id. It goes to the next replica when one fails."""
    name, last_id, body = None, "0", api.write({**body, "stream": True})
    for url in itertools.cycle(replicas):
        if name:
            request = session.get(f"{url}/v1/streams/{name}", headers={**headers, "Last-Event-ID": last_id})
        else:
            request = session.post(url + api.PATH, json=body, headers={**headers, "X-Resumable": "true"})
        with contextlib.suppress(aiohttp.ClientError):
            async with request as response:
                if response.status != 200:
                    assert (await response.json())["error"]["code"] in RECONNECT
                else:
                    name = response.headers["X-Stream-Id"]
                    while (frame := await response.content.readuntil(b"\n\n")).endswith(b"\n\n"):
                        first, *rest = lines = frame.decode().removesuffix("\n\n").split("\n")
                        if not first.startswith("id: "):  # only an error that is not part of the stream has no id
                            assert named_event(lines)["error"]["code"] in RECONNECT
                            break
                        last_id = first.removeprefix("id: ")
                        yield rest
                        if rest[0] in api.LAST_LINES:
                            return
        await asyncio.sleep(0.05)
