"""Runs the real vLLM and SGLang on a CPU, on loopback. `python -m tests.engines.rig` builds them once.

`serve_puppet` starts an engine with the puppet, a scripted model that has a real family's template and markers.
With `old=True` it starts an old release of the engine, which is built on first use.

`serve` starts one with a tiny model that was taught to reason, for what needs real logits or sampling.
It knows only the prompts in `models/examples.py`. Training may differ between processors,
so take expected values from the engine's own token ids rather than from fixed strings.

With that model, vLLM's forward pass and sampler are the plugin
in `vllm_plugin/`, which ignores `top_p`, penalties and the native `thinking_token_budget`.
SGLang runs its own inference; a `seed` with sampling crashes it, for want of a compiled kernel.
"""

from .cache import ENGINES, engine_python, engine_version, model_path
from .puppets import PuppetEngine, serve_puppet
from .server import REASONING_PARSER, SERVED_NAME, TOOL_PARSER, Engine, serve

__all__ = [
    "ENGINES",
    "REASONING_PARSER",
    "SERVED_NAME",
    "TOOL_PARSER",
    "Engine",
    "PuppetEngine",
    "engine_python",
    "engine_version",
    "model_path",
    "serve",
    "serve_puppet",
]
