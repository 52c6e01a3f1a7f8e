"""Compiles the simulated card against the installed torch, once for each state of the two."""

import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
BUILDS = Path(__file__).parents[2] / "build" / "simcuda"
FLAGS = ("-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC")


class UnavailableError(Exception):
    """This machine lacks something that the simulated card needs."""


class Libraries(NamedTuple):
    """torch and pynvml open the first two by these names, and so find the ones that we loaded."""

    cuda: Path
    nvml: Path
    operators: Path


def libraries():
    """The built libraries. The first call takes about half a minute."""
    torch = importlib.metadata.distribution("torch")
    packages = Path(torch.locate_file(""))
    digest = hashlib.sha256(f"{torch.version} {packages}".encode())
    for path in (Path(__file__), *sorted(SOURCES.glob("*.[ch]*"))):
        digest.update(path.read_bytes())
    folder = BUILDS / digest.hexdigest()[:12]
    names = "libcuda.so.1", "libnvidia-ml.so.1", "liboperators.so"
    built = Libraries(*(folder / name for name in names))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            _build(built, packages)
            (folder / "done").touch()
    return built


def _build(built, packages):
    # CUDA's wheel lacks the crt/ headers, which Triton's has.
    includes = "nvidia/cu13/include", "triton/backends/nvidia/include", "torch/include"
    if sys.platform != "linux" or not shutil.which("g++"):
        raise UnavailableError("needs Linux and g++")
    if not all((packages / include).is_dir() for include in includes):
        raise UnavailableError("needs a build of torch for CUDA 13")

    def compile_library(target, sources, *links):
        headers = [f"-isystem{packages / include}" for include in includes]
        files = [SOURCES / source for source in sources]
        naming = "-o", target, f"-Wl,-soname,{target.name}"
        subprocess.run(["g++", *FLAGS, *headers, *files, *naming, *links], check=True)

    compile_library(built.cuda, ["machine.cpp", "cudart.cpp", "libraries.cpp"])
    compile_library(built.nvml, ["nvml.cpp"], built.cuda)
    torch = f"-L{packages / 'torch/lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"
    compile_library(built.operators, ["operators.cpp"], built.cuda, *torch)
