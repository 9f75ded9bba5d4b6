"""Runs an engine's own reasoning parsers over whole outputs, under that engine's Python.

Usage: parser_worker.py ENGINE JOBS.json RESULTS.json. Files carry the data because engines log to stdout.
"""

import json
import sys
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# Turns thinking on in every parser that has a switch.
THINKING_ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


@cache
def tokenizer_with(tokens):
    """One token for each byte, and one for each of `tokens`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    if "<think:opensource>" in tokens:
        tokenizer.init_kwargs["token_suffix"] = ":opensource"
    return tokenizer


class Vllm:
    def __init__(self):
        from vllm.reasoning import ReasoningParserManager

        self.names = ReasoningParserManager.list_registered()

    def build(self, name, tokenizer, prompt, opened):
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
        from vllm.parser.parser_manager import ParserManager

        harmony = name == "openai_gptoss"  # it reads gpt-oss's real ids, and the library ships that vocabulary
        parser_class = ParserManager.get_parser(
            reasoning_parser_name=name,
            tool_parser_name="openai" if harmony else None,
            enable_auto_tools=harmony,
            is_harmony=harmony,
            tokenizer=tokenizer,
        )
        parser = parser_class(tokenizer, chat_template_kwargs=dict(THINKING_ON))
        parser.set_prompt_token_ids(tokenizer.encode(prompt))
        request = ChatCompletionRequest(model="m", messages=[], chat_template_kwargs=dict(THINKING_ON))

        def parse(output):
            ids = get_encoding().encode(output, allowed_special="all") if harmony else tokenizer.encode(output)
            thinking, content, calls = parser.parse(output, request, model_output_token_ids=ids)
            return thinking, content, [(call.name, call.arguments) for call in calls or ()]

        return parse


class Sglang:
    def __init__(self):
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        self.names = list(ReasoningParser.DetectorMap)
        self._parser_class = ReasoningParser

    def build(self, name, tokenizer, prompt, opened):
        # The server sets `force_reasoning` when the template opens the thinking.

        parser = self._parser_class(name, force_reasoning=opened, tokenizer=tokenizer, prefix=prompt)
        return lambda output: (*parser.parse_non_stream(output), [])


def run(engine, job):
    tokenizer = tokenizer_with(tuple(job["tokens"]))
    try:
        parse = engine.build(job["parser"], tokenizer, job["prompt"], job["opened"])
    except Exception as error:
        return {"unbuilt": f"{type(error).__name__}: {error}"}
    thinking, content, calls = parse(job["output"])
    return {"thinking": thinking or "", "content": content or "", "calls": calls}


def main(name, jobs, results):
    engine = {"vllm": Vllm, "sglang": Sglang}[name]()
    jobs = json.loads(Path(jobs).read_text())
    splits = {key: run(engine, job) for key, job in jobs.items()}
    Path(results).write_text(json.dumps({"names": engine.names, "splits": splits}))


if __name__ == "__main__":
    main(*sys.argv[1:])
