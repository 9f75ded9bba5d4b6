"""Installs the makers' own wheels, unpatched, without the packages that only a GPU needs."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

PLUGIN = Path(__file__).parent / "vllm_plugin"
STUB = Path(__file__).parent / "sglang_stub" / "sgl_kernel.py"


class Venv:
    def __init__(self, path):
        subprocess.run([sys.executable, "-m", "venv", path], check=True)
        self.python = path / "bin" / "python"
        (self.packages,) = path.glob("lib/python*/site-packages")
        self.pip("uv")

    def pip(self, *args):
        subprocess.run([self.python, "-m", "pip", "install", "-q", *args], check=True)

    def uv(self, *args):
        command = [self.python, "-m", "uv", "pip", "install", "-q", "--python", self.python, *args]
        # Away from the project, whose own uv settings must not apply.
        subprocess.run(command, check=True, cwd=self.packages)

    def requirements(self, package, *, without):
        """What an installed package requires, less the names that match the pattern."""
        (found,) = distributions(name=package, path=[str(self.packages)])
        return [
            line
            for line in found.requires
            if "extra ==" not in line
            and not re.fullmatch(without, re.match(r"[\w.-]+", line).group().lower().replace("_", "-"))
        ]


def vllm(path, version):
    gpu_only = (
        "torch.*|nvidia-.*|pynvvideocodec|flashinfer.*|tilelang|nvtx|fastsafetensors|instanttensor"
        "|quack-kernels|tokenspeed-mla|humming-kernels"
    )
    bare = "xgrammar|compressed-tensors"  # their dependencies would bring triton or another torch
    venv = Venv(path)
    # pip, not uv: pip honours a locally configured CPU build of torch.
    venv.pip("--no-compile", "torch==2.13.0")
    venv.uv("--no-deps", f"vllm=={version}")
    venv.uv(*venv.requirements("vllm", without=f"{gpu_only}|{bare}"), "loguru")
    venv.uv("--no-deps", *venv.requirements("vllm", without=f"(?!{bare}).*"))
    venv.uv(PLUGIN)


def sglang(path, version):
    # torch stays at SGLang's own pin, a CUDA build that also runs on a CPU: torchvision needs it.
    gpu_only = (
        "cuda-.*|nvidia-(cutlass|mathdx).*|nvshmem.*|flashinfer.*|humming-kernels|quack-kernels"
        "|sgl-(deep.*|fa3|flash-mla)|sglang-kernel|tilelang|torch-memory-saver|torchaudio|torchcodec"
        "|modelscope|py-spy|tml-renderers"
    )
    venv = Venv(path)
    venv.uv("--no-deps", f"sglang=={version}")
    venv.uv(*venv.requirements("sglang", without=gpu_only))
    shutil.copy(STUB, venv.packages)


def old_vllm(path, version):
    for_puppet(path, "vllm", version, unused="flashinfer.*|ninja|ray")


def old_sglang(path, version):
    gpu_only = "cuda-.*|nvidia-.*|flashinfer.*|quack-kernels|sgl-kernel|ninja"
    unused = "datasets|decord2|hf-transfer|modelscope|outlines|py-spy|timm"
    venv = for_puppet(path, "sglang", version, unused=f"{gpu_only}|{unused}")
    venv.uv("dill", "jsonschema", "triton")  # it imports these, and gets them through packages that are left out
    # It imports these modules as it starts, and calls none of them for a text model.
    # The real torchvision cannot be loaded beside a CPU build of torch.
    kernels = STUB.read_text()
    stubs = {
        "sgl_kernel/__init__.py": kernels,
        "sgl_kernel/kvcacheio.py": kernels,
        "torchvision/__init__.py": "",
        "torchvision/transforms/__init__.py": "",
        "torchvision/transforms/functional.py": "InterpolationMode = None\n",
    }
    for name, text in stubs.items():
        (venv.packages / name).parent.mkdir(exist_ok=True)
        (venv.packages / name).write_text(text)


def for_puppet(path, engine, version, *, unused):
    """Installs a release that will only serve the puppet. That needs no kernels, so any build of torch will do."""
    bare = "xgrammar|compressed-tensors"  # their dependencies would bring another torch
    venv = Venv(path)
    venv.pip("--no-compile", "torch==2.13.0")
    venv.uv("--no-deps", f"{engine}=={version}")
    venv.uv(*venv.requirements(engine, without=f"torch.*|{unused}|{bare}"), "loguru")
    venv.uv("--no-deps", *venv.requirements(engine, without=f"(?!{bare}).*"))
    return venv
