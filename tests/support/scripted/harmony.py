"""A scripted model that writes gpt-oss's format."""

from .model import Model
from .tiny import thinker
from .tokenizer import Tokenizer

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "Paris"}<|call|>'
MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", "<|constrain|>"]
TEMPLATE = r"""
{%- for m in messages %}
{%- if m.tool_calls and m.reasoning_content %}
{{- '<|start|>assistant<|channel|>analysis<|message|>' + m.reasoning_content + '<|end|>' }}
{%- endif %}
{{- '<|start|>' + m.role + ('<|channel|>final' if m.role == 'assistant' else '') + '<|message|>' + m.content }}
{{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|start|>assistant' }}{%- endif %}
""".strip()


def harmony_model(thought="Start at 2 and count: 3, 4, 5. So the sum is 5.", answer="The answer is 5."):
    reply = thinker(thought, answer, opener=ANALYSIS, closer=NEXT + FINAL, newlines=False)
    return Model(TEMPLATE, Tokenizer(added=(), special=MARKERS), eos="<|return|>", reply=reply)
