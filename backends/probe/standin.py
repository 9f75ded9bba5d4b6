"""Learns how a request's prompt ends, for engines whose streams do not begin with the prompt's ids.

Tokenizing the real conversation would freeze SGLang's other streams, so a short stand-in is tokenized instead. It keeps
only what templates decide by, so most requests share one and the engine is rarely asked.
"""

import re

from backends.answers import Answers
from backends.errors import unless_refused
from backends.profile import Profile
from backends.samples import TOOL, tool_round
from backends.tokenizer import Tokenizer
from middleware.request.model import Request, text_of
from middleware.types import Json

_SWITCHES = (
    "chat_template_kwargs", "chat_template", "reasoning_effort", "add_generation_prompt",
)  # fmt: skip
# This matches the switches that are written in a message: /no_think, <|think_off|>, "detailed thinking on".
_IN_MESSAGE = re.compile(
    r"/\w{0,8}think\w{0,8}|<\|?\w{0,8}think\w{1,8}\|?>|(?:detailed )?thinking(?: mode)?:? o(?:n|ff)\b"
)
# This finds the places where such a switch may be. It begins with a literal, so it is quick.
_MAYBE_SWITCH = re.compile(r"think(?:(?<=[\w/<|]think)|ing(?: mode)?:? o[nf])")
_TAIL = 128  # ids that are kept of the end of a prompt


async def prompt_like(request: Request, profile: Profile, tokenizer: Tokenizer, answers: Answers) -> list[int]:
    """Returns ids that end as this request's prompt does, leaving out a final message that is to be continued."""
    switches = switches_of(request)
    messages = request.messages
    if request.continued or profile.capabilities.dialect.always_cues:
        switches.pop("add_generation_prompt", None)
    if request.continued:
        messages = messages[:-1] if messages[-1].get("role") == "assistant" else messages
    chat = {**switches, "messages": _shorten(messages)}
    if request.has_tools:
        chat["tools"] = [TOOL]
    return await answers.remembered(chat, lambda: _render(tokenizer, chat, messages[-1:], switches))


def switches_of(request: Request) -> Json:
    """Returns the request's fields, apart from its messages and tools, that change how the template renders it."""
    return {name: request.body[name] for name in _SWITCHES if request.body.get(name) is not None}


async def _render(tokenizer: Tokenizer, chat: Json, last: list[Json], switches: Json) -> list[int]:
    """Returns the last ids of the stand-in's prompt.

    A strict template may refuse the stand-in's shape. A single user message is then rendered instead.
    """
    ids = await unless_refused(lambda: tokenizer.render(chat))
    ids = ids or await tokenizer.render({**switches, "messages": [_stub("user", last)]})
    return ids[-_TAIL:]


def _shorten(messages: list[Json]) -> list[Json]:
    """Returns the stand-in for a conversation, which keeps its latest switches and the roles at its two ends."""
    roles = [message.get("role") for message in messages]
    last_user = max((n for n, role in enumerate(roles) if role == "user"), default=len(roles))
    short = [_stub("system", messages[:1])] if roles[:1] in (["system"], ["developer"]) else []
    earlier = [message for message in messages[len(short) : last_user] if message.get("role") in ("user", "system")]
    if switched := [message for message in earlier if _switches_in(message)]:
        short += _stub("user", switched[-1:]), _stub("assistant", [])
    short.append(_stub("user", messages[last_user : last_user + 1]))
    if roles[-1:] in (["tool"], ["function"]):
        short += tool_round()
    elif roles[-1:] in (["assistant"], ["system"]) and len(roles) > 1:
        short.append(_stub(str(roles[-1]), messages[-1:]))
    return short


def _stub(role: str, sources: list[Json]) -> Json:
    """Returns a message that holds only the switches that are written in `sources`, or a greeting if there are none."""
    switches = [switch for message in sources for switch in _switches_in(message)]
    return {"role": role, "content": " ".join(switches) or "Hi"}


def _switches_in(message: Json) -> list[str]:
    """Returns the last few switches that are written in a message, in their order.

    The full pattern is run only around the word "think", since a message may be megabytes long.
    """
    found: list[str] = []
    text = text_of(message)
    for at in reversed([hit.start() for hit in _MAYBE_SWITCH.finditer(text)]):
        if len(found) >= 4:
            break
        start = max(at - 16, 0)
        found += [
            each.group() for each in _IN_MESSAGE.finditer(text, start, at + 24) if each.start() <= at < each.end()
        ]
    return found[::-1]
