"""A chat stream that outlives its connection and its proxy.

python examples/resume.py MODEL "Why is the sky blue?" http://proxy-1:8080 http://proxy-2:8080
"""

import asyncio
import itertools
import json
import os
import sys
import time

import aiohttp

RECONNECT = ("shutting_down", "stream_moved", "takeover_refused", "store_unavailable", "not_ready", "too_many_streams")


class StreamError(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]


async def stream_chat(session, replicas, body, headers=(), *, silence=45, patience=60):
    """Yields each chunk once, or raises `StreamError`.

    It moves to the next replica when a connection breaks or is quiet for `silence` seconds, which must be more than
    the proxy's `heartbeat`. It gives up after `patience` seconds of failed attempts.
    """
    stream_id, last_id, begun, deadline = None, "0", False, None
    for url in itertools.cycle(replicas):
        if stream_id:
            method, path, sent, own = "GET", f"/v1/streams/{stream_id}", None, {"Last-Event-ID": last_id}
        else:
            method, path, sent, own = "POST", "/v1/chat/completions", {**body, "stream": True}, {"X-Resumable": "true"}
        timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=silence)
        try:
            async with session.request(
                method, url + path, json=sent, headers=dict(headers) | own, timeout=timeout
            ) as response:
                if response.status >= 400:
                    raise StreamError((await response.json())["error"])
                stream_id = response.headers.get("X-Stream-Id")
                async for event_id, data in events(response):
                    if data == "[DONE]":
                        return
                    if "error" in (chunk := json.loads(data)):
                        if event_id is None and chunk["error"]["code"] in RECONNECT:
                            break
                        raise StreamError(chunk["error"])
                    last_id, begun, deadline = event_id, True, None
                    yield chunk
        except (aiohttp.ClientError, TimeoutError):
            pass
        except StreamError as error:
            if error.code not in RECONNECT or response.status < 400:
                raise
        deadline = deadline or time.monotonic() + patience
        if (begun and not stream_id) or time.monotonic() > deadline:
            raise StreamError({"code": "connection_lost", "message": "The stream broke, and could not be resumed."})
        await asyncio.sleep(0.2)


async def events(response):
    """The id and the data of each event. One that arrives in part is dropped, and is sent again on resuming."""
    rest = b""
    async for data in response.content.iter_any():
        *whole, rest = (rest + data).split(b"\n\n")
        for event in whole:
            fields = dict(line.split(": ", 1) for line in event.decode().split("\n"))
            yield fields.get("id"), fields["data"]


async def main(model, question, *replicas):
    body = {"model": model, "messages": [{"role": "user", "content": question}]}
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
    async with aiohttp.ClientSession() as session:
        async for chunk in stream_chat(session, replicas, body, headers):
            for choice in chunk["choices"]:
                print(choice["delta"].get("reasoning_content") or "", end="", file=sys.stderr, flush=True)
                print(choice["delta"].get("content") or "", end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
