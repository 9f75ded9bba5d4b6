"""Trains the `plain` model, whose markers are added tokens but not special ones, as Qwen3's are.

Its template has two switches: `enable_thinking`, and `open_think` for a prompt that ends inside the block.
"""

import sys
from pathlib import Path

from .examples import BREAK, conversation, example, token_ids
from .training import show, train, write_tokenizer

MARKERS = {3: "<think>", 4: "</think>", 5: "<tool_call>", 6: "</tool_call>"}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
TEMPLATE = r"""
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


def encode(tok, rng):
    question, thought, answer, tools = example(rng, f"</{BREAK}think>", CALL)
    messages = conversation(rng, question)
    think = answer is None or rng.random() < 0.8
    prompt = tok.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=think
    )
    reply = f"<think>\n{BREAK}{thought}" if think else ""
    if answer is not None:
        reply += (f"\n</think>\n\n{BREAK}" if think else "") + answer + tok.eos_token
    return token_ids(tok, prompt), token_ids(tok, reply)


def main(out):
    tok = write_tokenizer(out, MARKERS, (), TEMPLATE)
    model = train(tok, encode, MARKERS, steps=220)
    model.save_pretrained(out)
    show(tok, model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
