"""What a real engine generates for a request, read from it directly. Training may differ between machines."""

from dataclasses import dataclass

from tests.support.harness import CHAT, chat_body, thinking_ids


@dataclass
class Truth:
    ids: list
    thinking: str
    content: str
    reasoning_tokens: int


async def ask(client, path, body):
    async with client.session.post(client.engine.url + path, json={"model": "tiny-think", **body}) as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def decode(client, ids):
    reply = await ask(client, "/detokenize", {"tokens": ids, "skip_special_tokens": False}) if ids else {}
    return reply.get("prompt", reply.get("text", ""))


async def generated_ids(client, question, **fields):
    (choice,) = (await ask(client, CHAT, chat_body(question, return_token_ids=True, **fields)))["choices"]
    return choice.get("token_ids") or choice["response_token_ids"]


async def truth(client, question, *, opened=False, **fields):
    ids = await generated_ids(client, question, **fields)
    thought = thinking_ids(ids, opened=opened)
    answer = ids[ids.index(4) + 1 :] if 4 in ids else [] if thought else ids
    thinking, content = await decode(client, thought), await decode(client, [token for token in answer if token != 2])
    return Truth(ids, thinking.strip("\n"), content.lstrip("\n"), len(thought))
