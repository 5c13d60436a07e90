"""Installs tp, its extras and the shipped plugins into the Python that runs this, for a GPU or for a CPU.

With a GPU, or with TP_INSTALL=gpu on a login node, that is a plain pip install. Without one it leaves out the
gigabytes of CUDA packages that vLLM's wheel asks for. With --demo it installs only what `make demo` needs.
"""

import configparser
import os
import re
import subprocess
import sys
from importlib import metadata
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEMO = "--demo" in sys.argv[1:]
NOT_FOR_THE_DEMO = {
    # Of the extra `train`: for data from the Hub or in Parquet, and for self-play.
    *("datasets", "pyarrow", "openskill"),
    # Of vLLM: for its server, for other tokenizers, and for compiling.
    *("anthropic", "mcp", "model-hosting-container-standards", "prometheus-fastapi-instrumentator", "watchfiles"),
    *("mistral_common", "numba", "ninja", "depyf"),
}


def pip(*arguments: str) -> None:
    # Python compiles a file when it first imports it, and few of these are ever imported.
    lazily = ["--no-compile"] if DEMO or not sys.dont_write_bytecode else []
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", "install", *lazily]
    subprocess.run([*command, *arguments], check=True)


def wanted(requirements: list[str]) -> list[str]:
    return [line for line in requirements if not (DEMO and re.split(r"[^\w-]", line)[0] in NOT_FOR_THE_DEMO)]


def own_requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [text for name, text in setup["options.extras_require"].items() if name == "train" or not DEMO]
    return [line for text in (setup["options"]["install_requires"], *extras) for line in text.splitlines() if line]


def install_for_cpu(requirements: list[str]) -> None:
    torch, vllm = (next(line for line in requirements if line.startswith(f"{name}==")) for name in ("torch", "vllm"))
    pip(torch)
    pip("--no-deps", vllm)
    # vLLM lists what every platform needs first, and CUDA's needs from its torch line on.
    listed = takewhile(lambda line: not line.startswith("torch=="), metadata.requires("vllm") or ())
    common = [line for line in listed if "extra ==" not in line]
    pip("--no-warn-conflicts", *wanted(common), *(line for line in requirements if line != vllm))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"tp needs Python 3.11 or later, and this is {sys.version.split()[0]}; run `make PYTHON=python3.12`")
    gpu = os.environ.get("TP_INSTALL", "gpu" if Path("/dev/nvidiactl").exists() else "cpu") == "gpu"
    print(f"Installing {'the demo' if DEMO else 'everything'} for a {'GPU' if gpu else 'CPU'}.", flush=True)
    if gpu:
        pip(*wanted(own_requirements()))
    else:
        install_for_cpu(wanted(own_requirements()))
    pip("--no-deps", "--editable", str(ROOT))
    for plugin in () if DEMO else sorted(ROOT.glob("plugins/*/pyproject.toml")):
        pip("--no-warn-conflicts", "--editable", str(plugin.parent))


if __name__ == "__main__":
    main()
