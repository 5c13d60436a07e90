"""What a GPU node needs besides Python packages: a driver, and the means for Triton to compile its launchers."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tp.errors import JobError


@dataclass(frozen=True)
class Need:
    name: str
    met: bool
    detail: str
    """What was found, or else what to do."""


def driver(built_for: str | None) -> Need:
    """``built_for`` is ``torch.version.cuda``. A driver runs any build of its own major version or an earlier one."""
    import pynvml

    if built_for is None:
        return Need("driver", False, f"torch is a build for CPUs; {cuda_torch_fix()}")
    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetDriverVersion()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
    except pynvml.NVMLError as error:
        return Need("driver", False, f"no NVIDIA driver answers ({error}); check the profile's partition and gres")
    has = f"{version}, for CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    if cuda // 1000 < int(built_for.partition(".")[0]):
        fix = "ask for a newer driver, or load NVIDIA's cuda-compat in the profile's setup"
        return Need("driver", False, f"{has}, and torch is built for CUDA {built_for}; {fix}")
    return Need("driver", True, has)


def torch_is_for_cpus() -> bool:
    return _version("torch").endswith("+cpu")


def mixed_builds() -> str | None:
    """pip takes a CPU's torch for a GPU install where one of its indexes has that. The engines then fail on import."""
    if not (torch_is_for_cpus() and _version("flashinfer-python")):
        return None
    return (
        f"torch {_version('torch')} is a build for CPUs, and vLLM's other packages here are built for CUDA, so they "
        f"do not import together; {cuda_torch_fix()}"
    )


def cuda_torch_fix() -> str:
    return f"run `pip install 'torch==={_version('torch').partition('+')[0]}'` for the CUDA build"


def _version(distribution: str) -> str:
    """Empty where it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def compiler() -> Need:
    """Looked for as Triton does, and tried, since a node may have gcc without the C library's headers."""
    command = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    fix = "load one in the profile's setup, as with `module load gcc`, or name it in CC"
    if not command:
        return Need("gcc", False, f"there is no gcc or clang on PATH, and Triton needs a C compiler; {fix}")
    with suppress(OSError):
        trial = [command, "-fsyntax-only", "-x", "c", "-"]
        if subprocess.run(trial, input=b"#include <stdlib.h>\n", capture_output=True).returncode == 0:
            return Need("gcc", True, command)
    return Need("gcc", False, f"{command} cannot compile a C file, and Triton needs a compiler that can; {fix}")


def python_headers() -> Need:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if header.is_file():
        return Need("Python.h", True, str(header))
    package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
    fix = f"ask for the package {package} on the nodes, or install tp with a Python from conda or uv"
    return Need("Python.h", False, f"there is no {header}, which Triton compiles against; {fix}")


def require_compiler() -> None:
    """At a job's start. Triton would fail minutes later, with a compiler's exit status."""
    if lacking := [need.detail for need in (compiler(), python_headers()) if not need.met]:
        raise JobError("\n".join(lacking))
