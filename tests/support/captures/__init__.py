"""HTTP exchanges recorded from vLLM 0.35.0 and SGLang 1.0.1, serving a tiny reasoning model.

A case is named `<profile>__<request>`, and its record holds the server's flags, the request and the
raw response. `pieces.json` has the bytes (as Latin-1) of the token ids that the records use. They come
from the vocabulary of Hugging Face's SmolLM2-135M-Instruct (Apache-2.0), with ids 3 to 6 renamed to
`<think>`, `</think>`, `<tool_call>` and `</tool_call>`.
"""

import functools
import json
from pathlib import Path

_HERE = Path(__file__).parent
PIECES = {
    int(token): piece.encode("latin-1") for token, piece in json.loads((_HERE / "pieces.json").read_bytes()).items()
}


@functools.cache
def load(engine):
    """The records of "vllm" or "sglang", by case."""
    records = map(json.loads, (_HERE / f"{engine}.jsonl").read_bytes().splitlines())
    return {record["case"]: record for record in records}


def decode(ids):
    return b"".join(PIECES[token] for token in ids).decode(errors="replace")
