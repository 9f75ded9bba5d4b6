"""A scripted stand-in for vLLM and SGLang: their wire formats, with replies that a test chooses.

async with Engine("vllm", Model(reply="<think>a</think>b")) as engine:
    ...  # send requests to engine.url
"""

from .model import Model
from .server import Engine
from .tiny import TINY_TEMPLATE, thinker, tiny_reply
from .tokenizer import Tokenizer

__all__ = ["TINY_TEMPLATE", "Engine", "Model", "Tokenizer", "thinker", "tiny_reply"]
