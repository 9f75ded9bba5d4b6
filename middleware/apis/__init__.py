"""Translates between each API's bytes and the proxy's own requests and events.

To add an API, give it a folder like `chat`, and list it in `APIS`.
"""

from middleware.apis.chat import CHAT

APIS = {api.name: api for api in (CHAT,)}
# The routes that belong to no API, such as those for sessions, give their errors in this one's shape.
DEFAULT_API = CHAT
