"""Trains the `harmony` model, which writes the message format of gpt-oss.

Its architecture stays Llama, so the engines pass its output on raw unless they are given a parser.
"""

import sys
from pathlib import Path

from .examples import BREAK, LOOP, conversation, example, token_ids
from .training import show, train, write_tokenizer

MARKERS = {
    3: "<|start|>",
    4: "<|channel|>",
    5: "<|message|>",
    6: "<|end|>",
    7: "<|return|>",
    8: "<|call|>",
    9: "<|constrain|>",
}
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "Paris"}<|call|>'
TEMPLATE = r"""
{%- set last = namespace(tool='') %}
{%- if tools %}
{{- '<|start|>developer<|message|>Tools:' }}
{%- for t in tools %}{{- ' ' + t.function.name }}{%- endfor %}
{{- '<|end|>' }}
{%- endif %}
{%- for m in messages %}
{%- if m.role == 'assistant' and m.tool_calls %}
{%- set thought = m.reasoning_content or m.thinking %}
{%- if thought %}{{- '<|start|>assistant<|channel|>analysis<|message|>' + thought + '<|end|>' }}{%- endif %}
{%- if m.content %}
{{- '<|start|>assistant<|channel|>commentary<|message|>' + m.content + '<|end|>' }}
{%- endif %}
{%- for c in m.tool_calls %}
{%- set last.tool = c.function.name %}
{{- '<|start|>assistant<|channel|>commentary to=functions.' + last.tool + ' <|constrain|>json<|message|>' }}
{{- c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}
{{- '<|call|>' }}
{%- endfor %}
{%- else %}
{%- if m.role == 'assistant' %}{{- '<|start|>assistant<|channel|>final' }}
{%- elif m.role == 'tool' %}{{- '<|start|>functions.' + last.tool + ' to=assistant<|channel|>commentary' }}
{%- else %}{{- '<|start|>' + m.role }}
{%- endif %}
{{- '<|message|>' + (m.content or '') + '<|end|>' }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|start|>assistant' }}{%- endif %}
""".strip()


def encode(tok, rng):
    question, thought, answer, tools = example(rng, f"<|{BREAK}end|>", CALL)
    messages = conversation(rng, question)
    prompt = token_ids(tok, tok.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True))
    endless = answer is None
    if endless:
        thought = (LOOP * 10).strip()
    if rng.random() < (0.5 if endless else 0.3):
        # Cut short from outside: the model learns to answer after a cut, but never to make one.
        ids = token_ids(tok, thought)
        kept = ids[: max(0, rng.randrange(-2, len(ids)))]  # an empty analysis a little more often
        answer = "I stopped thinking." if endless else "I did not look it up." if tools else answer
        prompt += token_ids(tok, ANALYSIS) + kept + token_ids(tok, NEXT + FINAL)
        return prompt, token_ids(tok, answer + "<|return|>")
    ending = "" if endless else NEXT + (answer if tools else FINAL + answer + "<|return|>")
    return prompt, token_ids(tok, ANALYSIS + thought + ending)


def main(out):
    tok = write_tokenizer(out, MARKERS, MARKERS, TEMPLATE, eos="<|return|>")
    model = train(tok, encode, MARKERS, steps=260)
    stops = tok.convert_tokens_to_ids(["<|return|>", "<|call|>"])
    model.config.eos_token_id = stops[0]
    model.generation_config.eos_token_id = stops
    model.save_pretrained(out)
    show(tok, model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
