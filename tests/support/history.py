"""Later turns of a conversation, for tests of remembered thinking."""

from tests.support.harness import TOOLS, WEATHER, assistant, bearer, user

KEY = bearer("alice")


def sent_back(reply, arguments=None, **fields):
    """Returns the messages with which a client sends back the reply's tool call and its result."""
    (name, given), (call_id,) = reply.calls[0], reply.call_ids
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or given}}
    return [user(WEATHER), assistant(None, tool_calls=[call], **fields), {"role": "tool", "content": "Sun"}]


async def prompt_for(client, messages, headers=KEY, **fields):
    """Sends the messages, and returns the prompt that the engine made of them."""
    assert (await client.chat(messages=messages, tools=TOOLS, headers=headers, **fields)).status == 200
    return client.engine.generations[-1].prompt
