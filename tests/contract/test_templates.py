"""Public chat templates, really rendered, under a meaningless model name. `TEST_TEMPLATES` names their folder."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.harness import SUM, assistant, checked, scripted, sent, user
from tests.support.scripted import Model, Tokenizer

FOLDER = Path(os.environ["TEST_TEMPLATES"])
THOUGHT, SAID = "One two three", "It is four."
CONTROL_TOKEN = r"<\|[\w:]+\|?>|<\w+\|>|<｜[^<>]+｜>|\[/?[A-Z_]{4,}\]|</?seed:\w+>|<SPECIAL_\d+>|\]~!?b\[?\]?|\[e~\["


def kwargs(name, on, off):
    return {"on": {"chat_template_kwargs": {name: on}}, "off": {"chat_template_kwargs": {name: off}}, "switch": name}


@dataclass
class Family:
    format: str = "think"
    start: str = "<think>"
    end: str = "</think>"
    wrap: tuple = ("", "")
    on: dict = field(default_factory=dict)
    off: dict = None
    switch: str = None
    history: str = None
    tokens: str = "added"  # or "special", "unreachable", "text"
    cue: str = None  # a prompt without this turns thinking off, though it closes no block


ENABLE, THINKING = kwargs("enable_thinking", True, False), kwargs("thinking", True, False)
KEPT = {"history": "reasoning_content"}
COHERE = {
    "format": "cohere",
    "start": "<|START_THINKING|>",
    "end": "<|END_THINKING|>",
    "wrap": ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "tokens": "special",
}
FAMILIES = {
    "apertus": Family(
        "apertus", "<|inner_prefix|>", "<|inner_suffix|>", **ENABLE,
        tokens="special", cue="Deliberation: enabled", history="content.blocks",
    ),
    "cohere2-moe": Family(**COHERE, **kwargs("reasoning", True, False), **KEPT),
    "command-r7b": Family(**COHERE, history="tool_plan"),
    "deepseek-r1": Family(),
    "deepseek-r1-0528": Family(),
    "deepseek-r1-distill-llama": Family(),
    "deepseek-r1-distill-qwen": Family(),
    "deepseek-r1-distill-qwen-launch": Family(),
    "deepseek-v3.1": Family(**THINKING),
    "deepseek-v3.2": Family(**ENABLE, **KEPT),
    "deepseek-v4": Family(**ENABLE, **KEPT),
    "gemma-4": Family("gemma4", "<|channel>thought\n", "<channel|>", **ENABLE, **KEPT, tokens="special"),
    "glm-4.5": Family(**ENABLE, **KEPT),
    "glm-4.6": Family(**ENABLE, **KEPT),
    "glm-4.7-flash": Family(**ENABLE, **KEPT),
    "gpt-oss": Family(
        "harmony", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>",
        tokens="special", switch="reasoning_effort", history="thinking",
    ),
    "granite-3.3": Family(
        "think_response", wrap=("<response>", "</response>"), **THINKING, tokens="text", cue="<think>"
    ),
    "hunyuan-hy3": Family(
        "hunyuan", "<think:opensource>", "</think:opensource>", **kwargs("reasoning_effort", "high", "no_think"), **KEPT
    ),
    "kimi-k2-thinking": Family(),
    "kimi-k2.5": Family(**THINKING, **KEPT),
    "minimax-m2": Family(**KEPT),
    "ministral-3-reasoning": Family(
        "mistral", "[THINK]", "[/THINK]", tokens="unreachable", history="content[].thinking"
    ),
    "nemotron-3-nano": Family(**ENABLE, **KEPT),
    "nemotron-nano-v2": Family(off={"messages": [user("Hi /no_think")]}, switch="message", tokens="text"),
    "qwen3": Family(**ENABLE, **KEPT),
    "qwen3-thinking-2507": Family(**KEPT),
    "qwen3.5": Family(**ENABLE, **KEPT),
    "qwen3.5-small": Family(**ENABLE, **KEPT),
    "qwen3.6": Family(**ENABLE, **KEPT),
    "qwq": Family(),
    "seed-oss": Family("seed_oss", "<seed:think>", "</seed:think>", **kwargs("thinking_budget", 512, 0), **KEPT),
    "smollm3": Family(**ENABLE),
}  # fmt: skip
CONTROLS = ["llama-3.1", "qwen2.5", "qwen3-instruct-2507"]


def model_of(name, family):
    source = (FOLDER / f"{name}.jinja").read_text()
    tags = re.findall(r"<[^<>]+>|\[[^\]]+\]", family.start + family.end + "".join(family.wrap))
    groups = {"added": [], "special": sorted(set(re.findall(CONTROL_TOKEN, source)) - set(tags)), "unreachable": []}
    groups.get(family.tokens, []).extend(tags)

    def reply(prompt, _):
        tail, answer = prompt.rstrip(), f"{family.wrap[0]}\0{SAID}\0{family.wrap[1]}"
        if tail.endswith(family.end):
            return answer
        if family.cue and family.cue not in prompt:
            return SAID
        return f"{'' if tail.endswith(family.start.strip()) else family.start}\0{THOUGHT}\0{family.end}\0{answer}"

    return Model(source, Tokenizer(**groups), eos="<|return|>" if name == "gpt-oss" else "</s>", reply=reply, bos="<s>")


def test_every_template_is_covered():
    assert {path.stem for path in FOLDER.glob("*.jinja")} == {*FAMILIES, *CONTROLS}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
async def test_template(dialect, name):
    family = FAMILIES[name]
    async with scripted(dialect, model_of(name, family), name="m-7") as client:
        for client.engine.step in (1, 3):
            reply = await client.both("Hi", model="m-7", **family.on)
            assert (reply.split, reply.reasoning_tokens, reply.estimated) == ((THOUGHT, SAID), 3, False)
            if family.off:
                reply = await client.both("Hi", model="m-7", **family.off)
                assert (reply.split, reply.reasoning_tokens) == (("", SAID), 0)
        history = [user("Hi " + family.start), assistant("Hello", reasoning_content="Hm"), user("Go")]
        assert (await client.both(model="m-7", messages=history, **family.on)).split == (THOUGHT, SAID)

        (found,) = (await checked(client.engine))["backends"][0]["models"]
        switch = found["switch"] and found["switch"]["name"]
        assert (found["format"], switch, found["problems"]) == (family.format, family.switch, [])
        assert found["history_field"] == family.history


@pytest.mark.parametrize("name", FAMILIES)
async def test_template_is_recognised_even_if_the_probes_reply_has_no_thinking(name, log):
    model = model_of(name, FAMILIES[name])
    model.reply = "Hello."
    async with scripted("vllm", model) as client:
        await client.chat()
        assert log[-1]["format"] == FAMILIES[name].format


@pytest.mark.parametrize("name", CONTROLS)
async def test_control_comes_through_unchanged(dialect, name, log):
    model = model_of(name, Family())
    model.reply = "Hello."
    async with scripted(dialect, model) as client:
        await client.chat()
        model.reply = "\n<think>\nis a tag, and so is\n</think>\n"
        reply = await client.both()
        assert (reply.split, reply.reasoning_tokens, log[-1]["format"]) == (("", model.reply), 0, "none")
        assert "skip_special_tokens" not in sent(client.engine)


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3.6", {"preserve_thinking": True}),
        ("glm-4.7-flash", {"clear_thinking": False}),
        ("nemotron-3-nano", {"truncate_history_thinking": False}),
        ("qwen3.5", None),
    ],
)
async def test_keeping_earlier_thinking_reaches_the_templates_own_variable(name, variables):
    async with scripted("vllm", Model((FOLDER / f"{name}.jinja").read_text())) as client:
        await client.chat()
        client.engine.model.reply = "MY PLAN\n</think>\n\nHello"
        await client.chat("Hi", preserve_thinking=True)
        later = [user("Hi"), assistant("Hello"), user(SUM)]
        await client.chat(messages=later, thinking={"keep": "all"}, max_tokens=1)
        assert sent(client.engine).get("chat_template_kwargs") == variables
        assert ("MY PLAN" in client.engine.generations[-1].prompt) == bool(variables)
        await client.chat(messages=later, preserve_thinking=False, max_tokens=1)
        assert "chat_template_kwargs" not in sent(client.engine)
