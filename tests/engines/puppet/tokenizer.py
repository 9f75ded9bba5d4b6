"""Writes and reads a family's tokenizer. It runs in an engine's environment, which has the libraries.

`python -m tests.engines.puppet.tokenizer FOLDER SETTINGS_AS_JSON` writes one. Most families get the most common
pieces of the Tekken vocabulary, which comes with mistral-common, and their own markers. A small vocabulary makes
the engines start quickly, and splits characters outside ASCII over several tokens.
"""

import base64
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from .scripts import FENCE

SMALL_SIZE = 8000
TEKKEN_CONTROLS = 40  # of the real thousand; vLLM compiles a regex for each, several times a request
# How text is divided before merging. As in most current models, a run of newlines stays together.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# A byte-level vocabulary writes each unprintable byte as a character from U+0100 on.
PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
CHARACTER_OF_BYTE = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - PRINTABLE))}
BYTE_OF_CHARACTER = {character: byte for byte, character in CHARACTER_OF_BYTE.items()}

HARMONY_SPECIAL_IDS = range(199998, 200019)
HARMONY_NAMES = {
    199998: "startoftext",
    199999: "endoftext",
    200002: "return",
    200003: "constrain",
    200005: "channel",
    200006: "start",
    200007: "end",
    200008: "message",
    200012: "call",
}
TEKKEN_NAMES = {
    0: "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]",
    10: "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]",
    32: "[ARGS] [CALL_ID] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
}


def tekken_controls():
    """Gives the control tokens that come first in a Tekken vocabulary."""
    names = {first + n: name for first, row in TEKKEN_NAMES.items() for n, name in enumerate(row.split())}
    return [names.get(token, f"<SPECIAL_{token}>") for token in range(TEKKEN_CONTROLS)]


def small_tekken():
    """Gives the content of a tekken.json, cut down to its most common pieces."""
    whole = json.loads((Path(find_spec("mistral_common").origin).parent / "data/tekken_240911.json").read_text())
    controls = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(tekken_controls())]
    sizes = {"num_vocab_tokens": SMALL_SIZE, "default_vocab_size": SMALL_SIZE + len(controls)}
    sizes["default_num_special_tokens"] = len(controls)
    return {"vocab": whole["vocab"][:SMALL_SIZE], "special_tokens": controls, "config": whole["config"] | sizes}


def vocabulary_of(kind):
    """Gives the special tokens that come first, the ordinary pieces, and the special tokens that come last."""
    if kind == "harmony":
        from openai_harmony import load_harmony_encoding

        encoding = load_harmony_encoding("HarmonyGptOss")._inner
        pieces = [bytes(encoding.decode_bytes([token])) for token in range(HARMONY_SPECIAL_IDS.start)]
        return [], pieces, [f"<|{HARMONY_NAMES.get(token, f'reserved_{token}')}|>" for token in HARMONY_SPECIAL_IDS]
    pieces = [base64.b64decode(entry["token_bytes"]) for entry in small_tekken()["vocab"]]
    return tekken_controls() if kind == "tekken" else [], pieces, []


def byte_pair_model(first, pieces):
    """Turns pieces in order of rank into a BPE model, which merges any two pieces that make a third."""
    words = [piece.decode("latin-1").translate(CHARACTER_OF_BYTE) for piece in pieces]
    known = set(words)
    halves = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in known and right in known]
    return models.BPE({word: token for token, word in enumerate(first + words)}, merges, ignore_merges=True)


def write_tokenizer(folder, vocabulary, special, plain, bos, tekken_version):
    first, pieces, last = vocabulary_of(vocabulary)
    tokenizer = Tokenizer(byte_pair_model(first, pieces))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in first + last + special])
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=False) for text in plain])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, tokenizer.token_to_id(bos))])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
    (folder / "summary.json").write_text(json.dumps({"size": tokenizer.get_vocab_size(), "added": added}))
    if tekken_version:
        write_tekken(folder, tekken_version)


def write_tekken(folder, version):
    tekken = small_tekken()
    tekken["config"]["version"] = version
    if version == "v15":  # the first version to put the effort in the prompt
        efforts = {"type": "enum", "values": ["none", "high"], "accepts_none": True, "default": "none"}
        tekken["model_settings_builder"] = {"reasoning_effort": efforts}
    (folder / "tekken.json").write_text(json.dumps(tekken))


def read_tokenizer(path):
    """Gives the tokenizer, and each token's bytes by its id. An added token's bytes are between fences."""
    tokenizer = Tokenizer.from_file(str(path))
    added = tokenizer.get_added_tokens_decoder()
    pieces = {
        token: FENCE + text.encode() + FENCE if token in added else text.translate(BYTE_OF_CHARACTER).encode("latin-1")
        for text, token in tokenizer.get_vocab().items()
    }
    return tokenizer, pieces


if __name__ == "__main__":
    write_tokenizer(Path(sys.argv[1]), **json.loads(sys.argv[2]))
