"""The ways in which an engine is started."""

from dataclasses import dataclass

from tests.engines import rig
from tests.engines.puppet.families import FAMILIES

ENGINES = ("vllm", "sglang")
CONTEXT = 8192
ONLY_A_REASONING_PARSER = [
    ("qwen3.6", "vllm"),
    ("gemma-4", "vllm"),
    ("glm-4.7", "sglang"),
    ("deepseek-v4", "sglang"),  # either parser flag alone makes SGLang parse this one from its ids
]


@dataclass(frozen=True)
class SetUp:
    family: str
    engine: str
    reasoning_parser: bool = False
    tool_parser: bool = True
    stream_interval: int = 1  # SGLang's only way to send several tokens a step

    @property
    def bare(self):
        """Whether the engine is started with no parser flags."""
        return not (self.reasoning_parser or self.tool_parser)

    @property
    def proxy_parses_calls(self):
        return not self.tool_parser and FAMILIES[self.family].shows_calls

    @property
    def name(self):
        parts = [self.family, self.engine]
        parts += ["parser"] if self.reasoning_parser else []
        parts += [] if self.tool_parser else ["bare" if self.bare else "no-tool-parser"]
        parts += [f"interval-{self.stream_interval}"] if self.stream_interval > 1 else []
        return "+".join(parts)

    def serve(self):
        return rig.serve_puppet(
            self.engine,
            self.family,
            reasoning_parser=self.reasoning_parser,
            tool_parser=self.tool_parser,
            flags=["--stream-interval", str(self.stream_interval)],
            context=CONTEXT,
            step_seconds=0.001,
        )


def _every_set_up():
    for family in FAMILIES.values():
        for engine in ENGINES:
            if (settings := family.on(engine)) is None:
                continue
            yield SetUp(family.name, engine, tool_parser=False)
            # For gpt-oss, vLLM's reasoning parser cannot be turned off.
            if "tool_parser" in settings and (family.name, engine) != ("gpt-oss", "vllm"):
                yield SetUp(family.name, engine)
            if "reasoning_parser" in settings:
                yield SetUp(family.name, engine, reasoning_parser=True)
    for family, engine in ONLY_A_REASONING_PARSER:
        yield SetUp(family, engine, reasoning_parser=True, tool_parser=False)
    for family in ("qwen3", "deepseek-v3.2", "gemma-4", "gpt-oss"):
        yield SetUp(family, "sglang", stream_interval=4)
    yield SetUp("qwen3.6", "sglang", tool_parser=False, stream_interval=4)


ALL = {set_up.name: set_up for set_up in _every_set_up()}

# What CI runs: each family at least once, and each set-up that has shown a fault.
SELECTION = [
    "deepseek-v3.2+vllm+parser",  # tool openers that are partly text
    "deepseek-v4+vllm+parser",
    "mistral-small-4+vllm",  # an effort that must not be a template argument
    "mistral-small-4+vllm+parser",
    "gemma-4+vllm",  # a tool parser that waits for special markers; thinking that interrupts the answer
    "ministral-3+vllm",
    "glm-4.7+vllm",  # a tool grammar that forbids the thinking
    "qwen3.6+vllm",
    "kimi-k2-thinking+sglang",
    "glm-4.7+sglang",  # a grammar that starts again on the second leg
    "glm-4.7+sglang+parser",
    "gpt-oss+sglang+parser",  # a cut that rules out the call
    "gpt-oss+vllm+parser",  # an effort that only the top-level field sets
    "deepseek-v4+sglang+parser",  # text without the markers that the ids hold
    "deepseek-v4+sglang",
    "kimi-k2-thinking+vllm+parser",  # a parser that misses the thinking after an earlier turn
    "ministral-3+sglang+parser",  # a grammar that does not wait for the thinking
    "qwen3+sglang+interval-4",
    "qwen3+vllm+parser",
    "qwen3-thinking-2507+sglang",
    "qwen3.5+sglang+parser",
    "nemotron-3+sglang+parser",
    "glm-4.5+vllm+parser",
    "deepseek-r1+sglang+parser",
    "deepseek-r1-0528+vllm",
    "deepseek-r1-distill-qwen+vllm+parser",
    "deepseek-r1-distill-llama+sglang",
    "deepseek-r1-launch+sglang",
    "deepseek-v3.1+sglang+parser",
    "minimax-m2+sglang+parser",
    "kimi-k2.5+vllm+parser",
    "magistral+vllm+parser",  # a grammar that does not wait for the thinking
    "seed-oss+vllm",
    "qwen2.5+vllm+bare",
    "llama-3.1+sglang+bare",  # a call with no opener
    "qwen3.6+sglang+bare",
    "glm-4.7+sglang+bare",
    "gemma-4+vllm+bare",
    "kimi-k2.5+vllm+bare",  # ids that hold the name
    "deepseek-v3.1+vllm+bare",  # a template that shows no tools, and refuses calls
    "mistral-small-4+vllm+bare",  # an engine that forbids calls under `tool_choice: "none"`
]
