"""Names the type of a JSON object, which is used where fields pass through the proxy unread."""

from typing import Any

Json = dict[str, Any]
