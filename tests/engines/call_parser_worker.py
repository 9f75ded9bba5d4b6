"""Runs an engine's own tool parsers over whole outputs, under that engine's Python.

Usage: call_parser_worker.py ENGINE JOBS.json RESULTS.json. Each result is the text and the calls.
"""

import json
import sys
from pathlib import Path

from parser_worker import tokenizer_with


def vllm(name, tokenizer, tools, output):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    request = ChatCompletionRequest(model="m", messages=[], tools=tools, tool_choice="auto")
    parser_class = ParserManager.get_parser(tool_parser_name=name, enable_auto_tools=True, tokenizer=tokenizer)
    parser = parser_class(tokenizer, request.tools, chat_template_kwargs={"enable_thinking": False, "thinking": False})
    _, text, calls = parser.parse(output, request, True, tokenizer.encode(output))
    return text or "", [(call.name, call.arguments) for call in calls or ()]


def sglang(name, tokenizer, tools, output):
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    text, calls = FunctionCallParser([Tool(**tool) for tool in tools], name, tokenizer).parse_non_stream(output)
    return text or "", [(call.name, call.parameters) for call in calls]


def main(engine, jobs, results):
    parse = {"vllm": vllm, "sglang": sglang}[engine]
    found = [
        parse(job["parser"], tokenizer_with(tuple(job["tokens"])), job["tools"], job["output"])
        for job in json.loads(Path(jobs).read_text())
    ]
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
