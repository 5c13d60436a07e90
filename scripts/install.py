"""Installs tp, its extras and the shipped plugins into the Python that runs this, for a GPU or for a CPU.

With a GPU, or with TP_INSTALL=gpu on a login node, that is a plain pip install. Without one it leaves out the
gigabytes of CUDA packages that vLLM's wheel asks for.
"""

import configparser
import os
import subprocess
import sys
from importlib import metadata
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments], check=True)


def requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [text for name, text in setup["options.extras_require"].items() if name != "gpu"]
    return [line for text in (setup["options"]["install_requires"], *extras) for line in text.splitlines() if line]


def install_for_cpu(wanted: list[str]) -> None:
    torch, vllm = (next(line for line in wanted if line.startswith(f"{name}==")) for name in ("torch", "vllm"))
    pip("install", torch)
    pip("install", "--no-deps", vllm)
    # vLLM lists what every platform needs first, and CUDA's needs from its torch line on.
    listed = takewhile(lambda line: not line.startswith("torch=="), metadata.requires("vllm") or ())
    common = [line for line in listed if "extra ==" not in line]
    pip("install", "--no-warn-conflicts", *common, *(line for line in wanted if line != vllm))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"tp needs Python 3.11 or later, and this is {sys.version.split()[0]}; run `make PYTHON=python3.12`")
    gpu = os.environ.get("TP_INSTALL", "gpu" if Path("/dev/nvidiactl").exists() else "cpu") == "gpu"
    print(f"Installing for a {'GPU' if gpu else 'CPU'}; this takes a few minutes.", flush=True)
    if gpu:
        pip("install", *requirements(), "--editable", f"{ROOT}[gpu]")
    else:
        install_for_cpu(requirements())
        pip("install", "--no-deps", "--editable", str(ROOT))
    for plugin in sorted(ROOT.glob("plugins/*/pyproject.toml")):
        pip("install", "--no-warn-conflicts", "--editable", str(plugin.parent))


if __name__ == "__main__":
    main()
