"""Writes the model folder that an engine loads: a tokenizer, a chat template and settings, but no weights."""

import hashlib
import json
import os
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
LONGEST_CONTEXT = 1 << 20
SMALLEST_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": LONGEST_CONTEXT,
    "bos_token_id": None,
}


def template_of(family):
    if not os.environ.get("TEST_TEMPLATES"):
        raise RuntimeError("The puppet needs public chat templates: set TEST_TEMPLATES to a folder of them.")
    return Path(os.environ["TEST_TEMPLATES"], f"{family.template}.jinja").read_text(encoding="utf-8")


def cached_tokenizer(family, cache, python):
    """Gives the folder in `cache` that holds the family's tokenizer. If there is none, `python` writes it."""
    names = ("vocabulary", "special", "plain", "bos", "tekken_version")
    settings = json.dumps({name: getattr(family, name) for name in names})
    key = settings + (HERE / "tokenizer.py").read_text(encoding="utf-8")
    return cached(cache, key, lambda folder: [python, "-m", f"{__package__}.tokenizer", folder, settings])


def cached_packages(requirements, cache, python):
    """Gives a folder in `cache` that holds these packages, for PYTHONPATH."""
    install = [python, "-m", "pip", "install", "--quiet", "--no-deps", *requirements, "--target"]
    return cached(cache, " ".join(requirements), lambda folder: [*install, folder])


def cached(cache, key, command_to_fill):
    """Gives the folder in `cache` for this key. If there is none, a command fills a new one."""
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:16]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (unfinished := Path(scratch, "unfinished")).mkdir()
            subprocess.run(command_to_fill(unfinished), check=True, cwd=ROOT)
            if not folder.exists():  # another process may have been quicker
                unfinished.rename(folder)
    return folder


def write_model(folder, family, engine, tokenizer, step_seconds, changes):
    """Fills `folder`. `changes` has, by file name, keys to set in a JSON file or the whole text of any file."""
    summary = json.loads((tokenizer / "summary.json").read_text())
    end_ids = {"eos_token_id": [summary["added"][end] for end in family.ends]}
    files = {
        "config.json": SMALLEST_LLAMA | end_ids | {"vocab_size": summary["size"]} | family.on(engine).get("config", {}),
        "generation_config.json": end_ids,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "bos_token": family.bos,
            "eos_token": family.eos or family.ends[0],
            "model_max_length": LONGEST_CONTEXT,
        },
        "puppet.json": {"family": asdict(family), "step_seconds": step_seconds},
    }
    for name, change in changes.items():
        files[name] = change if isinstance(change, str) else files.get(name, {}) | change
    if "chat_template.jinja" not in files:
        files["chat_template.jinja"] = template_of(family)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    for name in ("tokenizer.json", "tekken.json"):
        if (tokenizer / name).exists():
            (folder / name).symlink_to(tokenizer / name)
