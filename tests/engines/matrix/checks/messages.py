"""Conversations of other shapes than one question."""

from tests.engines.matrix.exchange import QUESTION, Such
from tests.support.harness import assistant, user

from .registry import check

BRIEF, POLITE = "Be brief, like a zebra.", "Be polite, like a walrus."
EARLIER = [user("What is 1 + 1?"), assistant("It is 2.")]


def system(content, role="system"):
    return {"role": role, "content": content}


def holding(*texts):
    return Such(f"one that holds each of {texts} once", lambda prompt: all(prompt.count(text) == 1 for text in texts))


@check()
async def second_question(ask):
    earlier = [EARLIER[0], EARLIER[1] | {"reasoning_content": "One and one."}]
    (await ask(messages=[*earlier, user(QUESTION)])).expect()


@check()
async def prefill(ask):
    messages = [user(QUESTION), assistant("The answer")]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "enable_thinking": None}
    exchange = await ask({"thought": "The answer must be 5."}, messages, **fields)
    prompt = Such("one that ends in the prefill", lambda text: text.endswith("The answer"))
    # SGLang puts the prefill after the generation prompt, which may have opened the thinking.
    if any(leg.text.startswith(" must be") for leg in exchange.legs):
        exchange.expect(" must be 5.", prompt=prompt)
    else:
        exchange.expect("", " is **5**.", prompt=prompt)


@check()
async def developer_message(ask):
    exchange = await ask(messages=[system(BRIEF, "developer"), user(QUESTION)])
    exchange.expect(prompt=holding(BRIEF), must_be_served=True)


@check()
async def several_system_messages(ask):
    exchange = await ask(messages=[system(BRIEF), system(POLITE), user(QUESTION)])
    exchange.expect(prompt=holding(BRIEF, POLITE), must_be_served=True)


@check()
async def late_system_message(ask):
    exchange = await ask(messages=[system(BRIEF), *EARLIER, system(POLITE), user(QUESTION)])
    exchange.expect(prompt=holding(BRIEF, POLITE), must_be_served=True)
