"""Translates between each API's bytes and the proxy's own requests and events.

To add an API, give it a folder like these three, and list it in `APIS`.
"""

from middleware.apis.chat import CHAT
from middleware.apis.messages import MESSAGES
from middleware.apis.responses import RESPONSES

APIS = {api.name: api for api in (CHAT, RESPONSES, MESSAGES)}
# The routes that belong to no API, such as those for sessions, give their errors in this one's shape.
DEFAULT_API = CHAT
