"""Builds requests of the Responses and Messages APIs, and the events from which their replies are made."""

from middleware.apis.base import Options
from middleware.apis.messages import MESSAGES
from middleware.apis.responses import RESPONSES
from middleware.apis.seal import Seal, cipher_for
from middleware.events import FinishReason
from middleware.output.parts import Parts
from middleware.request.model import View
from middleware.steps import CallFragment, Channel, Span, Step

SEAL = Seal([cipher_for(b"a secret")], "alice")
NAME = "0123456789abcdef" * 2
HELLO = {"role": "user", "content": "Hi"}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
NO_PARAMETERS = {"type": "object", "properties": {}}
PICTURE = "data:image/png;base64,AAAA"


def options(**given):
    return Options(**{"reply_id": NAME, "seal": SEAL, "may_store": True, **given})


def messages_request(*messages, given=(), **fields):
    """`given` has any options that differ from the usual ones."""
    return MESSAGES.decode({"model": "m", "messages": list(messages or [HELLO]), **fields}, options(**dict(given)))


def responses_request(*items, given=(), **fields):
    return RESPONSES.decode({"model": "m", "input": list(items or [HELLO]), **fields}, options(**dict(given)))


def says(role, *content):
    """Returns a message whose content is one string, or else a list of blocks in which each string is a text."""
    if len(content) == 1 and isinstance(content[0], str):
        return {"role": role, "content": content[0]}
    return {"role": role, "content": [text(each) if isinstance(each, str) else each for each in content]}


def text(words):
    return {"type": "text", "text": words}


def chat_image(url=PICTURE):
    return {"type": "image_url", "image_url": {"url": url}}


def chat_turn(content="", thinking=None, calls=()):
    """Returns an assistant's message as an engine gets it. Each call is an id, a name and arguments."""
    message = {"role": "assistant", "content": content}
    if thinking:
        message |= {"reasoning_content": thinking, "reasoning": thinking}
    if calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in calls
        ]
    return message


def chat_result(call_id, content):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def chat_tool(name, parameters=NO_PARAMETERS, description="", **fields):
    function = {"name": name, "description": description, "parameters": parameters, **fields}
    return {"type": "function", "function": function}


def tool_names(request):
    return [tool["function"]["name"] for tool in request.body.get("tools", ())]


class Writer:
    """Gives the events of one choice, a step at a time."""

    def __init__(self):
        self._parts = Parts(0, View())

    def think(self, words, logprobs=None):
        return self._write(Channel.THINKING, words, logprobs)

    def say(self, words, logprobs=None):
        return self._write(Channel.ANSWER, words, logprobs)

    def call(self, index, name="", arguments="", call_id=""):
        """Returns the events for a piece of a call that the engine's tool parser has found."""
        fragment = CallFragment(index=index, id=call_id, name=name, arguments=arguments, fields={})
        return self._parts.events_for([], Step(tool_calls=[fragment]), Channel.ANSWER)

    def end(self, reason=FinishReason.STOP, stop_string=None):
        return self._parts.events_for([], Step(finish=reason, stop_string=stop_string), Channel.ANSWER)

    def _write(self, channel, words, logprobs):
        step = Step(text=words, tokens=1, logprobs=logprobs)
        return self._parts.events_for([Span(channel, text=words, tokens=1)], step, channel)
