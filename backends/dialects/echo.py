"""vLLM's first delta holds the whole prompt if the prompt's text ends in U+FFFD. No client may get that."""

from collections.abc import Sequence

from middleware.errors import invalid
from middleware.request.model import text_of
from middleware.split.token_text import BROKEN, TokenText
from middleware.types import Json


def avoid(body: Json) -> bool:
    """Changes `body` so that it is not echoed. Returns whether its prompt must still be checked.

    vLLM looks past special tokens at the end unless they are kept, so they are kept. A continued message
    loses its broken character, which the model then writes anew.
    """
    messages = body["messages"]
    if not any(BROKEN in text_of(message) or BROKEN in str(message.get("reasoning")) for message in messages):
        return False
    body["skip_special_tokens"] = False
    if body.get("continue_final_message"):
        body["messages"] = [*messages[:-1], _mended(messages[-1])]
    return True


def check(prompt: Sequence[int], token_text: TokenText) -> None:
    if token_text.of(prompt[-4:])[0].endswith(BROKEN):
        raise invalid("messages", "give a prompt that ends in U+FFFD, which this engine would echo")


def _mended(message: Json) -> Json:
    content = message.get("content")
    if isinstance(content, list) and content and isinstance(content[-1], dict):
        return {**message, "content": [*content[:-1], {**content[-1], **_mend(content[-1], "text")}]}
    return {**message, **_mend(message, "content")}


def _mend(fields: Json, name: str) -> Json:
    text = fields.get(name)
    if not isinstance(text, str):
        return {}
    # Templates trim whitespace, which would bring an earlier U+FFFD to the end.
    first_broken = text.find(BROKEN, len(text.rstrip(BROKEN + " \t\r\n")))
    return {name: text[:first_broken]} if first_broken >= 0 else {}
