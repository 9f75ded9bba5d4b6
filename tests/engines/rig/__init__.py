"""Runs the real vLLM and SGLang on a CPU, serving tiny models that were taught to reason.

`python -m tests.engines.rig` builds everything once; `serve` then starts an engine on loopback.
The models know only the prompts in `models/examples.py`. Training may differ between processors,
so take expected values from the engine's own token ids rather than from fixed strings.

vLLM's front end, scheduler and grammars are its own, but its forward pass and sampler are the plugin
in `vllm_plugin/`, which ignores `top_p`, penalties and the native `thinking_token_budget`.
SGLang runs its own inference; a `seed` with sampling crashes it, for want of a compiled kernel.
"""

from .cache import ENGINES, MODELS, engine_python, engine_version, model_path
from .server import REASONING_PARSER, SERVED_NAME, TOOL_PARSER, Engine, serve

__all__ = [
    "ENGINES",
    "MODELS",
    "REASONING_PARSER",
    "SERVED_NAME",
    "TOOL_PARSER",
    "Engine",
    "engine_python",
    "engine_version",
    "model_path",
    "serve",
]
