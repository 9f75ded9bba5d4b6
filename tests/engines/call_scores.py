"""Scores the call parser, and each engine's own parser classes, on whole outputs. It prints every difference.

Usage: python -m tests.engines.call_scores [FOLDER]

Without a folder, the outputs are well-formed calls, and the expected result is the call that was written. A folder
holds Dynamo's fixtures for tool calls. The expected result is then the one that they record for Dynamo's own parser.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.core.call_support import SYNTAXES, TABLES, parse, tools_with, written
from tests.engines.rig import engine_python

WORKER = Path(__file__).with_name("call_parser_worker.py")
ENGINES = ("vllm", "sglang")
# For each syntax: vLLM's parser, SGLang's parser, and Dynamo's families.
NAMES = {
    "hermes": ("hermes", "hermes", "hermes qwen25"),
    "llama3": ("llama3_json", "llama3", "llama3_json"),
    "mistral_json": ("mistral", "mistral", "mistral"),
    "deepseek_v3": ("deepseek_v3", "deepseekv3", "deepseek_v3"),
    "deepseek_v31": ("deepseek_v31", "deepseekv31", "deepseek_v3_1"),
    "deepseek_v32": ("deepseek_v32", "deepseekv32", "deepseek_v3_2"),
    "deepseek_v4": ("deepseek_v4", "deepseekv4", "deepseek_v4"),
    "kimi_k2": ("kimi_k2", "kimi_k2", "kimi_k2"),
    "gemma4": ("gemma4", "gemma4", "gemma4"),
    "qwen_xml": ("qwen3_coder", "qwen3_coder", "qwen3_coder nemotron_nano"),
    "glm": ("glm47", "glm47", "glm47"),
    "minimax_m2": ("minimax_m2", "minimax-m2", "minimax_m2"),
}
STRINGS = ["Paris", "null", "007", '"quoted"', "\n  two lines\n", "é 🦜 \\n", "a < b &amp; c", '{"k": 1}', ""]
VALUES = [
    *((text, {"type": "string"}) for text in STRINGS),
    (9007199254740993, {"type": "number"}),
    (5, {"anyOf": [{"type": "integer"}, {"type": "null"}]}),
    (None, {"type": ["integer", "null"]}),
    (False, {"type": "boolean"}),
    ({"k": [1, "2", None, {"m": 1.5}]}, {"type": "object"}),
]


class Case(NamedTuple):
    label: str
    syntax: str
    output: str
    tools: list
    expected: tuple  # the text and the calls


def well_formed():
    for name in NAMES:
        syntax = SYNTAXES[name]
        closer = syntax.argument[0].partition("$value")[2].strip() if syntax.argument else syntax.tags[-1]
        for value, schema in [*VALUES, (f"a {closer} b", {"type": "string"})]:
            calls = [("f", {"a": value, "b": 2}), ("g", {"b": 3})]
            tools = tools_with(a=schema, b={"type": "integer"})
            output = written(syntax, calls).replace("[TOOL_CALLS][", "[TOOL_CALLS] [")  # SGLang needs the space
            yield Case(f"{name} {value!r}", name, output, tools, ("", calls))


def fixtures(folder):
    syntaxes = {family: name for name, (*_, families) in NAMES.items() for family in families.split()}
    for path in sorted(folder.rglob("*.batch*.yaml")):
        file = yaml.safe_load(path.read_text(encoding="utf-8"))
        for label, case in file["cases"].items():
            if file["family"] in syntaxes and "calls" in (theirs := case.get("expected", {}).get("dynamo", {})):
                tools = [{"type": "function", "function": tool} for tool in case["tools"]]
                expected = theirs["normal_text"], [(call["name"], call["arguments"]) for call in theirs["calls"]]
                yield Case(f"{file['family']} {label}", syntaxes[file["family"]], case["model_text"], tools, expected)


def engine_results(engine, cases):
    jobs = [
        {
            "parser": NAMES[case.syntax][ENGINES.index(engine)],
            "tokens": [*TABLES[case.syntax].by_text, "<think>", "</think>"],
            "tools": case.tools,
            "output": case.output,
        }
        for case in cases
    ]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "SGLANG_USE_CPU_ENGINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.json").write_text(json.dumps(jobs))
        command = [engine_python(engine), WORKER, engine, "jobs.json", "results.json"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(Path(folder, "results.json").read_text())


def comparable(text, calls):
    """Returns a result without the whitespace around its text, and with its arguments in one form."""
    return (text or "").strip(), [(name, json.dumps(_loaded(each), sort_keys=True)) for name, each in calls]


def _loaded(arguments):
    try:
        return json.loads(arguments)
    except (TypeError, ValueError):
        return arguments


def main(folder=None):
    cases = list(fixtures(Path(folder)) if folder else well_formed())
    if not cases:
        sys.exit(f"{folder} has no fixtures for a known family.")
    results = {
        "expected": [case.expected for case in cases],
        "thinkproxy": [parse(case.syntax, case.output, case.tools, size=1)[:2] for case in cases],
        **{engine: engine_results(engine, cases) for engine in ENGINES},
    }
    results = {who: [comparable(*result) for result in each] for who, each in results.items()}
    for n, case in enumerate(cases):
        if any(each[n] != results["expected"][n] for each in results.values()):
            print(case.label, *(f"  {who:11}{each[n]}" for who, each in results.items()), sep="\n")
    for who in ("thinkproxy", *ENGINES):
        pairs = list(zip(results[who], results["expected"], strict=True))
        calls, both = sum(one[1] == other[1] for one, other in pairs), sum(one == other for one, other in pairs)
        print(f"{who}: of {len(cases)}, {calls} have the expected calls, and {both} also the expected text")


if __name__ == "__main__":
    main(*sys.argv[1:])
