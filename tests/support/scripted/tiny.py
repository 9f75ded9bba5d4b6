"""The template and the habits of the tiny model that the captures were recorded with."""

import itertools
import re

from .constraints import constraint, satisfy, tool_call
from .tokenizer import BOUNDARY

TINY_TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nTools:' }}
{%- for t in tools %}{{- ' ' + t.function.name }}{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' and m.reasoning_content %}
{{- '<think>\n' + m.reasoning_content.strip() + '\n</think>\n\n' }}
{%- endif %}
{{- m.content or '' }}
{%- for c in m.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + c.function.name + '", "arguments": ' }}
{{- c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}
{{- '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}
{{- '<think>\n\n</think>\n\n' }}
{%- elif open_think is defined and open_think %}
{{- '<think>\n' }}
{%- endif %}
{%- endif %}
""".strip()

_USER, _ASSISTANT = "<|im_start|>user\n", "<|im_start|>assistant\n"
_AGAIN = " Wait, let me check again."
_KNOWN = {
    "in Chinese": ("A parrot 🦜 says 你好, 鹦鹉🦜", "🦜 你好，世界! 🎉"),
    "Which tag": ("The tag is </\0think> spelled out.", "It is </\0think>, as plain text."),
    "<|im_start|>tool\n": ("The tool has answered.", "It is sunny in Paris."),
    "weather": ("I need the weather tool.", tool_call("get_weather", {"city": "Paris"})),
    "Think forever": (None, "I have thought enough."),
}


def _after(script, said):
    """What is left of `script` after `said`, which may end inside a character; None if they differ."""
    script, said = (text.encode(errors="surrogateescape") for text in (script, said))
    for byte in said:
        script = script.lstrip(BOUNDARY.encode())
        if script[:1] != bytes([byte]):
            return None
        script = script[1:]
    return script.decode(errors="surrogateescape")


def _turn(prompt, body, opener):
    """The end of the prompt that holds this turn's output so far."""
    if _ASSISTANT in prompt:
        return prompt.rpartition(_ASSISTANT)[2]
    asked = [m.get("content") for m in body.get("messages") or () if m.get("role") != "assistant"]
    if asked and isinstance(asked[-1], str) and asked[-1] and asked[-1] in prompt:
        head = prompt.rpartition(opener)[0]
        return prompt[(head if asked[-1] in head else prompt).rindex(asked[-1]) + len(asked[-1]) :]
    return prompt[max(prompt.rfind(opener), 0) :]


def thinker(thought, answer, opener="<think>", closer="</think>", newlines=True, number=5):
    """A reply that thinks and then answers, from wherever the prompt leaves off, and obeys constraints.

    A `thought` of None never ends. `number` is what a constrained answer is built around.
    """
    pad = "\n" if newlines else ""

    def free(turn):
        before, opened, inside = turn.partition(opener)
        if not opened and closer not in turn:
            if before and (rest := _after(answer, before)) is not None:
                return rest
            begun = max(n for n in range(len(opener)) if turn.endswith(opener[:n]))
            start = opener[begun:]
        else:
            start, inside = "", inside if opened else turn
        whole = f"{pad}\0{thought}{pad}{closer}{pad * 2}\0{answer}"
        if thought is not None and (rest := _after(whole, inside)) is not None:
            return start + rest
        for found in re.finditer(re.escape(closer), inside):
            said = inside[found.end() :]
            for rest in (_after(f"{pad * 2}\0{answer}", said), _after(answer, said.lstrip("\n"))):
                if rest is not None:
                    return rest
        if closer in inside:
            return answer
        if thought is not None:
            return whole
        rest = _after(pad + _AGAIN.lstrip() + _AGAIN * (len(inside) // len(_AGAIN) + 1), inside)
        return itertools.chain([start + (rest or "")], itertools.repeat(_AGAIN))

    def reply(prompt, body):
        text = free(_turn(prompt, body, opener))
        if not (bound := constraint(body)):
            return text
        fitting = satisfy(*bound, number, answer)
        if bound[0] != "structural_tag" or closer not in str(bound[1]):
            return fitting
        if not isinstance(text, str):
            return text
        return text.partition(closer)[0] + closer + fitting

    return reply


def tiny_reply(prompt, body):
    question = prompt.rpartition(_USER)[2]
    for phrase, script in _KNOWN.items():
        if phrase in question:
            return thinker(*script)(prompt, body)
    if not (sums := re.findall(r"(\d{1,3}) \+ (\d{1,3})", question)):
        return thinker("Let me think.", "Hello there.")(prompt, body)
    a, b = map(int, sums[-1])
    counted = ", ".join(map(str, range(a + 1, a + b + 1)))
    thought = f"Start at {a} and count: {counted}. So the sum is {a + b}."
    answer = f'{{"answer": {a + b}}}' if "JSON" in question else f"The answer is {a + b}."
    # Like the real one, it gets the sum wrong when a constraint takes its thinking away.
    bound = constraint(body)
    rushed = bound and bound[0] != "structural_tag" and "</think>" not in question
    return thinker(thought, answer, number=b if rushed else a + b)(prompt, body)
