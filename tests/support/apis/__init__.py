"""A writer and a strict reader for each API. They share no code with the proxy, so that they can find its faults.

Each module has its `PATH`, a `write` that turns a Chat request into the API's own, and `read_stream`, `read_whole` and
`read_error`. A writer leaves a field as it is if the API has no place for it, or if its value is not a usual one.
"""

from tests.support.apis import chat, messages, responses

APIS = {"chat": chat, "responses": responses, "messages": messages}
