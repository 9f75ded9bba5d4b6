"""The engines and the chat requests on which today's code is compared with a release."""

from dataclasses import dataclass, field

from tests.support.harness import (
    ANSWER,
    CHINESE,
    DIALECTS,
    FOREVER,
    JSON_SUM,
    OFF,
    OPENED,
    SCHEMA,
    SPELLED,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    assistant,
    bearer,
    user,
)
from tests.support.scripted import TINY_TEMPLATE, Engine, Model, thinker
from tests.support.scripted.harmony import ANALYSIS, CALL, NEXT, harmony_model


def harmony_caller():
    """Returns a model in gpt-oss's format that calls a tool when it is asked about the weather."""
    model = harmony_model()
    usual = model.reply

    def reply(prompt, body):
        if WEATHER not in prompt or "<|start|>tool" in prompt:
            return usual(prompt, body)
        return f"{ANALYSIS}Look it up.{NEXT}{CALL}".removeprefix(prompt.partition("<|start|>assistant")[2])

    model.reply = reply
    return model


def without_newlines():
    """Returns a model with no newlines around its markers, so that a cut writes only the closer in every version."""
    template = TINY_TEMPLATE.replace(r"\n</think>\n\n", "</think>").replace(r"<think>\n", "<think>")
    return Model(template, reply=thinker(SUM_THOUGHT, SUM_ANSWER, newlines=False))


def engines():
    """Returns engines of each kind in each dialect. Each serves the model "KIND-DIALECT", so one proxy takes all."""
    made = [Engine("vllm", harmony_caller(), "harmony_parser-vllm", reasoning_parser="harmony", tool_parser=True)]
    for dialect in DIALECTS:
        made += [
            Engine(dialect, name=f"plain-{dialect}"),
            Engine(dialect, name=f"tool_parser-{dialect}", tool_parser=True),
            Engine(dialect, name=f"parsers-{dialect}", reasoning_parser=True, tool_parser=True),
            Engine(dialect, without_newlines(), f"no_newlines-{dialect}"),
            Engine(dialect, harmony_caller(), f"harmony-{dialect}"),
            *(Engine(dialect, name=f"pair-{dialect}") for _ in range(2)),
        ]
    return made


@dataclass
class Case:
    """One request, and the circumstances in which it is sent."""

    question: str = SUM
    fields: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    kind: str = "plain"  # of engine
    engine: dict = field(default_factory=dict)  # settings of that engine, for this request only
    flags: bool = False  # whether the proxy runs with OTHER_FLAGS
    dialects: tuple = tuple(DIALECTS)
    modes: tuple = ("stream", "whole")
    status: int = 200
    shows: str = ""  # text that the reply must hold, as proof that the case reaches what it is named for
    cuts: bool = False  # whether the proxy ends an engine request early
    corrected: bool = False  # whether the reply was changed on purpose, so that corrected.txt holds it


def cut(question=SUM, fields=(), *, after=18, engine=(), kind="no_newlines", **options):
    """Returns a case in which the proxy ends an engine request early.

    The engine waits after that many tokens. If it ran on to its end, the proxy might read the last chunk before it
    wrote its own, and would then copy fields such as `system_fingerprint` sooner. So `after` must be below the length
    of the first leg and its `max_tokens`, and above the length of any later leg.
    """
    waiting = {"fail_after": (after, "hang"), **dict(engine)}
    return Case(question, dict(fields), kind=kind, engine=waiting, cuts=True, **options)


OTHER_FLAGS = ["--exact-text", "--always-usage", "--reasoning-field", "reasoning", "--wrap-up", " Enough."]

STREAM, VLLM, SGLANG = ("stream",), ("vllm",), ("sglang",)
INLINE, HIDDEN = {"X-Reasoning-Field": "inline"}, {"include_reasoning": False}
SESSION, RESUMABLE = {**bearer("key"), "X-Session-Id": "s"}, {"X-Resumable": "true"}
RUNNING = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
LOGPROBS, IDS, STEPS = {"logprobs": True, "top_logprobs": 1}, {"return_token_ids": True}, {"step": [3, 1, 5]}
WITH_TOOLS, BUDGET = {"tools": TOOLS}, {"thinking_budget": 8}
NAMED_TOOL = {**WITH_TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_weather"}}}
CONTINUED = {
    "messages": [user(SUM), assistant("<think>\nStart at 2")],
    "continue_final_message": True,
    "add_generation_prompt": False,
}

CASES = {
    "plain": Case(shows="reasoning_content"),
    "characters of several tokens": Case(CHINESE, shows="鹦"),
    "spelled closer": Case(SPELLED),
    "opened by the prompt": Case(fields=OPENED),
    "off in the template": Case(fields=OFF),
    "off by a control": Case(fields={"reasoning_effort": "none"}),
    "continued message": Case(fields=CONTINUED),
    "length in the thinking": Case(fields={"max_tokens": 6}, shows="length"),
    "length in the answer": Case(fields={"max_tokens": 31}, shows="length"),
    "parsers": Case(kind="parsers"),
    "parsers, characters of several tokens": Case(CHINESE, kind="parsers"),
    "parsers, steps": Case(kind="parsers", engine=STEPS),
    "steps": Case(engine=STEPS),
    "one step": Case(engine={"step": 100}),
    "logprobs": Case(fields=LOGPROBS, shows="top_logprobs"),
    "logprobs, steps": Case(CHINESE, LOGPROBS, engine=STEPS, shows="top_logprobs"),
    "logprobs, parsers": Case(fields=LOGPROBS, kind="parsers", shows="top_logprobs"),
    "token ids": Case(fields=IDS, dialects=VLLM, shows='"prompt_token_ids":['),
    "token ids, parsers": Case(fields=IDS, kind="parsers", engine=STEPS, dialects=VLLM, shows='"token_ids":['),
    "token ids, whole": Case(fields=IDS, dialects=SGLANG, modes=("whole",), shows="response_token_ids"),
    "token ids, refused": Case(fields=IDS, dialects=SGLANG, modes=STREAM, status=400),
    "sglext ids": Case(
        fields={"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True},
        dialects=SGLANG,
        shows="output_ids",
    ),
    "two choices": Case(fields={"n": 2}, shows='"index":1'),
    "running usage": Case(fields=RUNNING, modes=STREAM),
    "running usage, two choices, steps": Case(fields={**RUNNING, "n": 2}, engine=STEPS, modes=STREAM),
    "no usage": Case(fields={"stream_options": None}, modes=STREAM),
    "hidden": Case(fields=HIDDEN),
    "hidden, logprobs, parsers": Case(fields=HIDDEN | LOGPROBS, kind="parsers"),
    "hidden, token ids": Case(fields=HIDDEN | IDS, dialects=VLLM),
    "inline": Case(headers=INLINE, shows="</think>"),
    "inline, length": Case(fields={"max_tokens": 6}, headers=INLINE, shows="<think>"),
    "inline, harmony": Case(headers=INLINE, kind="harmony", shows="</think>"),
    "reasoning field": Case(headers={"X-Reasoning-Field": "reasoning"}, shows='"reasoning":'),
    "other flags": Case(fields={"stream_options": None}, flags=True, shows=r"\n"),
    "other flags, inline": Case(headers=INLINE, flags=True, shows="</think>"),
    "other flags, wrap-up": cut(fields=BUDGET, flags=True, shows="Enough"),
    "stop": cut(fields={"stop": [" is"]}, after=33, kind="plain"),
    "stop, never reached": Case(fields={"stop": [" is 6", "count"]}),
    "stop, kept": cut(
        fields={"stop": " is", "include_stop_str_in_output": True, "no_stop_trim": True}, after=33, kind="plain"
    ),
    "stop, parsers, steps": cut(fields={"stop": ["swer i"]}, kind="parsers", engine=STEPS, after=33),
    "budget, not reached": Case(fields={"thinking_budget": 100}),
    "budget": cut(fields=BUDGET),
    "budget, steps, logprobs": cut(fields=BUDGET | LOGPROBS, engine=STEPS),
    "budget, token ids": cut(fields=BUDGET | IDS, dialects=VLLM),
    "budget, running usage": cut(fields=BUDGET | RUNNING, modes=STREAM),
    "budget, two choices": cut(fields={**BUDGET, "n": 2}, modes=("whole",)),
    "budget, harmony": cut(fields=BUDGET, kind="harmony"),
    "budget, harmony's parser": cut(fields=BUDGET, kind="harmony_parser", dialects=VLLM),
    "budget, newlines": cut(FOREVER, {"thinking_budget": 3}, kind="plain", corrected=True),
    "budget, newlines, parsers": cut(FOREVER, {"thinking_budget": 3}, kind="parsers", corrected=True),
    "reserve": cut(fields={"max_tokens": 20, "answer_reserve": 10}),
    "reserve, newlines": cut(FOREVER, {"max_tokens": 14, "answer_reserve": 8}, after=12, kind="plain", corrected=True),
    "schema": Case(JSON_SUM, {"response_format": SCHEMA}),
    "schema, no newlines": Case(JSON_SUM, {"response_format": SCHEMA}, kind="no_newlines"),
    "schema, parsers": Case(JSON_SUM, {"response_format": SCHEMA}, kind="parsers"),
    "schema, vLLM's field": Case(JSON_SUM, {"structured_outputs": {"json": ANSWER}}),
    "schema, budget": cut(JSON_SUM, {"response_format": SCHEMA, **BUDGET}),
    "call": Case(WEATHER, WITH_TOOLS, kind="tool_parser", shows="get_weather"),
    "call, parsers": Case(WEATHER, WITH_TOOLS, kind="parsers", shows="get_weather"),
    "call, steps": Case(WEATHER, WITH_TOOLS, kind="tool_parser", engine=STEPS, shows="get_weather"),
    "call, named": Case(WEATHER, NAMED_TOOL, kind="tool_parser", shows="get_weather"),
    "call as text": Case(WEATHER, WITH_TOOLS, dialects=SGLANG, shows="<tool_call>", corrected=True),
    "harmony": Case(kind="harmony", shows="reasoning_content"),
    "harmony, call": Case(WEATHER, kind="harmony", shows="get_weather"),
    "harmony, call with tools": Case(WEATHER, WITH_TOOLS, kind="harmony", dialects=SGLANG, shows="get_weather"),
    "harmony's parser": Case(kind="harmony_parser", dialects=VLLM, shows="reasoning_content"),
    "harmony's parser, call": Case(WEATHER, WITH_TOOLS, kind="harmony_parser", dialects=VLLM, shows="get_weather"),
    "echo": Case(fields={**CONTINUED, "echo": True}, dialects=VLLM),
    "session": Case(headers=SESSION),
    "session, call": Case(WEATHER, WITH_TOOLS, SESSION, kind="parsers", shows="get_weather"),
    "resumable": Case(headers=RESUMABLE, modes=STREAM, shows="id: 2\n"),
    "resumable, two choices, session": Case(
        fields={"n": 2}, headers=RESUMABLE | SESSION, modes=STREAM, shows="id: 2\n"
    ),
    "resumable, budget": cut(fields=BUDGET, headers=RESUMABLE, modes=STREAM, shows="id: 2\n"),
    "resumable, whole": Case(headers=RESUMABLE, modes=("whole",), status=400),
    "our 400, value": Case(fields={"thinking_budget": "many"}, status=400, shows="invalid_value"),
    "our 400, contradiction": Case(fields={"enable_thinking": False, **BUDGET}, status=400, shows="contradiction"),
    "our 400, header": Case(headers={"X-Reasoning-Field": "other"}, status=400),
    "unknown model": Case(fields={"model": "absent"}, dialects=VLLM, status=404),
    "engine's 400": Case(fields={"temperature": -1}, status=400, shows="temperature"),
    "engine's 400, schema": Case(fields={"structured_outputs": {"json": {"type": "no-such-type"}}}, status=400),
    # Outside a session, SGLang would not stream a whole reply, which would then start again and fail again.
    "failover": Case(
        headers=SESSION, kind="pair", engine={"fail_after": (20, "error")}, shows='"finish_reason":"stop"'
    ),
    "engine fails": Case(engine={"fail_after": (5, "error")}, modes=STREAM, shows="has failed"),
    "engine fails, whole": Case(headers=SESSION, engine={"fail_after": (5, "error")}, modes=("whole",), status=500),
}
