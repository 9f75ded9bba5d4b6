"""The cache folder: which pieces it holds, and whether each is finished and current."""

import fcntl
import hashlib
import inspect
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

from . import install

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
ENGINES = ("vllm", "sglang")
MODEL = "plain"  # the trained one
PIECES = (*ENGINES, MODEL)  # in build order
# Releases that lack much of what the proxy uses. They serve only the puppet, and are built when first wanted.
OLD_RELEASES = {"old_vllm": "0.12.0", "old_sglang": "0.5.9"}


def engine_version(name):
    if name in OLD_RELEASES:
        return OLD_RELEASES[name]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (pin,) = project["optional-dependencies"][name]
    return pin.removeprefix(f"{name}==")


def engine_python(name):
    return ready(name) / "bin" / "python"


def old_engine_python(name):
    """Gives the interpreter of an engine's old release, which is built first if need be."""
    set_up([f"old_{name}"])
    return engine_python(f"old_{name}")


def model_path():
    return ready(MODEL)


def cache_folder():
    return Path(os.environ.get("TEST_ENGINE_CACHE") or "~/.cache/thinkproxy/engines").expanduser().absolute()


def folder(piece):
    if piece not in (known := (*PIECES, *OLD_RELEASES)):
        raise ValueError(f"{piece!r} is none of {', '.join(known)}")
    return cache_folder() / (f"models/{piece}" if piece == MODEL else piece)


def digest(piece):
    if piece in ENGINES:
        inputs = [engine_version(piece), *map(inspect.getsource, (install.Venv, getattr(install, piece)))]
        plugin = [install.PLUGIN / "pyproject.toml", *sorted(install.PLUGIN.rglob("*.py"))]
        files = plugin if piece == "vllm" else [install.STUB]
    elif piece in OLD_RELEASES:
        recipe = (install.Venv, install.for_puppet, getattr(install, piece))
        inputs = [engine_version(piece), *map(inspect.getsource, recipe)]
        files = [install.STUB]
    else:
        inputs = [piece, ""]
        files = [HERE / "models" / f"{name}.py" for name in ("think", "examples", "training")]
    inputs += [file.read_text(encoding="utf-8") for file in files]
    return hashlib.sha256("\0".join(inputs).encode()).hexdigest()


def stamp(piece):
    return folder(piece) / ".stamp"


def is_current(piece):
    return stamp(piece).exists() and stamp(piece).read_text() == digest(piece)


def ready(piece):
    if not is_current(piece):
        raise RuntimeError(f"{folder(piece)} is missing or outdated: run `python -m tests.engines.rig`")
    return folder(piece)


def build(piece):
    if piece != MODEL:
        getattr(install, piece)(folder(piece), engine_version(piece))
        return
    # vLLM's environment already has torch and transformers.
    subprocess.run([engine_python("vllm"), "-m", f"{__package__}.models.think", folder(piece)], check=True, cwd=ROOT)


def set_up(pieces=PIECES):
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (cache_folder() / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # checkouts share the cache
        for piece in pieces:
            if is_current(piece):
                print(f"{piece}: up to date", flush=True)
                continue
            print(f"{piece}: building in {folder(piece)}", flush=True)
            wanted = digest(piece)
            stamp(piece).unlink(missing_ok=True)
            if folder(piece).exists():
                shutil.rmtree(folder(piece))
            folder(piece).mkdir(parents=True)
            build(piece)
            stamp(piece).write_text(wanted)
