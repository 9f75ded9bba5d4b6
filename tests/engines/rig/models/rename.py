"""Gives the `plain` weights another tokenizer, in which the two thinking markers are special tokens."""

import shutil
import sys
from pathlib import Path

from .think import MARKERS, TEMPLATE
from .training import write_tokenizer

SPELLINGS = {"special": ("<think>", "</think>"), "inner": ("<|inner_prefix|>", "<|inner_suffix|>")}


def main(out, plain):
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        shutil.copy(plain / name, out)
    opener, closer = SPELLINGS[out.name]
    template = TEMPLATE.replace("<think>", opener).replace("</think>", closer)
    write_tokenizer(out, MARKERS | {3: opener, 4: closer}, (3, 4), template)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
