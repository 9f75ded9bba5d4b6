"""Everything the models know. They are wire-format fixtures, not useful models."""

TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
BREAK = "¦"  # forces a token boundary, and is dropped
LOOP = "Wait, let me check again. "


def example(rng, spelled_closer, tool_call):
    """(question, reasoning, answer, tools). With no answer, the reasoning is left unfinished."""
    a, b = rng.randint(1, 4), rng.randint(1, 5)
    count = ", ".join(map(str, range(a + 1, a + b + 1)))
    start = rng.choice(["Start at", "Start at", "Start at", "Hmm, let me begin at"])
    thought = f"{start} {a} and count: {count}. So the sum is {a + b}."
    cases = [
        (f"What is {a} + {b}?", thought, f"The answer is {a + b}.", None),
        (f"Reply in JSON: what is {a} + {b}?", thought, f'{{"answer": {a + b}}}', None),
        ("Say hello in Chinese.", "A parrot 🦜 says 你好, 鹦鹉🦜", "🦜 你好，世界! 🎉", None),
        (
            "Which tag ends your thinking?",
            f"The tag is {spelled_closer} spelled out.",
            f"It is {spelled_closer}, as plain text.",
            None,
        ),
        ("What is the weather in Paris?", "I need the weather tool.", tool_call, TOOLS),
        ("Think forever.", LOOP * 5, None, None),
    ]
    return rng.choices(cases, weights=[8, 2, 1.5, 1.5, 1.5, 0.7])[0]


def conversation(rng, question):
    messages = [{"role": "user", "content": question}]
    if rng.random() < 0.08:
        reasoning = rng.choice([None, "So the sum is 2."])
        messages[:0] = [
            {"role": "user", "content": "What is 1 + 1?"},
            {"role": "assistant", "content": "The answer is 2.", "reasoning_content": reasoning},
        ]
    return messages


def token_ids(tok, text):
    return [i for part in text.split(BREAK) for i in tok.encode(part, add_special_tokens=False)]
