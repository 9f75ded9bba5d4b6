"""The puppet: a model with no weights, which writes a scripted reply inside real vLLM or SGLang.

It has a real family's chat template and markers. The engines are unpatched, so their templates, detokenizers,
parsers, schedulers and grammars are their own. `tests.engines.rig.serve_puppet` starts one.

What the puppet is and writes:
    families.toml, families.py    each family's markers, and the engines' parsers for it
    calls.py                      how a family writes a tool call
    scripts.toml, scripts.py      what to write, and the record of what was written
    turns.py, reply.py            which token comes next
    tokenizer.py, folder.py       the files that an engine loads

How it gets into an engine:
    vllm_*.py, entry_points/      vLLM's platform plugin
    sglang_models/                SGLang's external model package
    fork_server.py                starts servers without importing the engine each time

Much of this package runs in the engines' environments, where the project's dependencies are not installed.
"""
