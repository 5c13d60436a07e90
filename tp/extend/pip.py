"""Installs and removes distributions, with the pip of the Python that runs tp."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from tp.config.node import printable
from tp.errors import InputError
from tp.extend.registry import OWN, canonical

_HELD = (OWN, "torch", "transformers", "vllm", "megatron-core")
"""These work only together, so a plugin that wants another version of one is refused."""


def install(spec: str, *, editable: bool = False) -> str:
    """The name of the distribution that the spec stands for."""
    if not spec.strip() or spec.startswith("-"):
        raise InputError("SPEC must name one package: a folder, a wheel, a git URL or NAME==VERSION")
    path = Path(os.path.expanduser(spec))
    if os.path.isfile(path) or any(os.path.isfile(path / name) for name in ("pyproject.toml", "setup.py")):
        spec = os.path.abspath(path)  # pip would look a bare folder name up in the index
    with tempfile.TemporaryDirectory() as scratch:
        held = Path(scratch, "constraints.txt")
        report = Path(scratch, "report.json")
        with held.open("w") as file:
            for name in _HELD:
                with suppress(PackageNotFoundError):
                    file.write(f"{name}=={version(name)}\n")
        target = ["--editable", spec] if editable else [spec]
        _pip("install", "--constraint", str(held), "--report", str(report), *target)
        installed = json.loads(report.read_bytes())["install"]
    if asked := [item["metadata"]["name"] for item in installed if item["requested"]]:
        return canonical(asked[0])
    # It was there already.
    if spec.endswith(".whl"):
        _pip("install", "--force-reinstall", "--no-deps", spec)  # one that was built again keeps its version
        return canonical(os.path.basename(spec).partition("-")[0])
    return canonical(re.split(r"[^\w.-]", spec.strip())[0])


def uninstall(name: str) -> None:
    _pip("uninstall", "--yes", name)


def _pip(action: str, *arguments: str) -> None:
    if find_spec("pip") is None:
        raise InputError(printable(f"{sys.executable} has no pip; run `{sys.executable} -m ensurepip`"))
    command = [sys.executable, "-P", "-m", "pip", action, "--disable-pip-version-check", *arguments]
    if subprocess.run(command, stdout=2).returncode:
        # Without the spec, since a URL may hold a token.
        raise InputError(f"pip could not {action} it, for the reason above; no lock was changed")
