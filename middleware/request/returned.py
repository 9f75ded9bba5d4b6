"""Gathers the thinking that a client sends back, in any of its shapes, into `reasoning_content` and `reasoning`."""

import re

from middleware.types import Json

OPENER, CLOSER = "<think>", "</think>"  # the tags of inline thinking, whatever the model's own markers are

_OTHER_FIELDS = ("thinking", "reasoning_details", "thinking_blocks")  # Ollama's, OpenRouter's and LiteLLM's
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_MAX_BLOCKS = 16  # inline blocks are limited, since each costs a pass over the text
_OPENING = re.compile(rf"\s*{OPENER}")
# This matches the closer as the proxy writes it, on a line of its own. The thinking may quote one within a line.
_OWN_CLOSER = re.compile(rf"\n{CLOSER}(?:\n\n|\s*\Z)")


def gathered(message: Json, *, parts: bool, tags: bool) -> Json:
    """Returns an assistant's message with its thinking under `reasoning_content` and `reasoning` alone.

    `parts` and `tags` say whether to take thinking parts and inline tags out of the content too.
    The same object is returned if there is nothing to gather.
    """
    content = given = message.get("content")
    from_parts = from_tags = ""
    if parts and isinstance(content, list) and any(map(_is_thinking, content)):
        from_parts = _text_in([part for part in content if _is_thinking(part)])
        content = [part for part in content if not _is_thinking(part)] or ""
    if tags:
        from_tags, content = _without_tags(content)
    fields = [name for name in _OTHER_FIELDS if name in message and (parts or name != "thinking")]
    if content is given and not fields:
        return message

    copies = [_text_in(message.get(name)) for name in ("reasoning_content", *fields)]
    thinking = most_complete([*copies, from_parts, from_tags])
    result = {name: value for name, value in message.items() if name not in fields}
    if content is not given:
        result["content"] = content
    return {**result, "reasoning_content": thinking, "reasoning": thinking} if thinking else result


def most_complete(copies: list[str]) -> str:
    """Returns the first copy of the thinking, or a longer one that contains it.

    Some clients keep just one fragment of the thinking in one of their fields.
    """
    best = ""
    for copy in copies:
        if len(copy.strip()) > len(best.strip()) and best.strip() in copy:
            best = copy
    return best


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _THINKING_PARTS


def _text_in(value: object) -> str:
    """Returns the readable thinking in a string, a block or a list of blocks. Encrypted blocks have none.

    Blocks are joined with nothing between them, since clients often keep one for each streamed fragment.
    """
    if isinstance(value, list):
        summaries = (block.get("summary") for block in value if isinstance(block, dict))
        return "".join(map(_text_in, value)) or "".join(map(_text_in, summaries))
    if isinstance(value, dict):
        return _text_in(value.get("thinking") or value.get("reasoning") or value.get("text"))
    return value if isinstance(value, str) else ""


def _without_tags(content: object) -> tuple[str, object]:
    """Splits content into its leading inline thinking and the rest. Content with none is returned as it is."""
    if isinstance(content, str):
        return _split(content) or ("", content)
    if isinstance(content, list) and content:
        first = content[0]
        text = first.get("text") if isinstance(first, dict) else first
        if isinstance(text, str) and (found := _split(text)):
            thinking, answer = found
            return thinking, ([{"type": "text", "text": answer}, *content[1:]] if answer else content[1:] or "")
    return "", content


def _split(text: str) -> tuple[str, str] | None:
    """Returns the thinking and the answer of a text that begins with closed blocks of thinking."""
    thoughts: list[str] = []
    while len(thoughts) < _MAX_BLOCKS and (found := _first_block(text)):
        thoughts.append(found[0])
        text = found[1]
    return ("\n".join(filter(None, thoughts)), text) if thoughts else None


def _first_block(text: str) -> tuple[str, str] | None:
    """Returns the thinking in the text's leading block and the text after it, or None if it has no closed one."""
    if not (opening := _OPENING.match(text)):
        return None
    start = opening.end()
    own = _OWN_CLOSER.search(text, start) if text.startswith("\n", start) else None
    end = own.start() + 1 if own else text.find(CLOSER, start)
    return None if end < 0 else (text[start:end].strip("\n"), text[end + len(CLOSER) :].lstrip("\n"))
