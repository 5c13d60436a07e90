"""Where the nodes will look for Hugging Face's cache, so that the login node downloads to the same place."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tp.cluster.site import Site

_NAMES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")
_SETS_CACHE = re.compile(rf"(?<![\w{{$])({'|'.join(_NAMES)})=")
_ASSIGNED = re.compile(r"(?<![\w{$-])([A-Za-z_]\w*)=")
_VALUE = r"""(?:"[^"`(\\]*"|'[^']*'|[^\s"'`;&|<>()\\])*"""
_ONLY_ASSIGNS = re.compile(rf"\s*(?:export\s+)?[A-Za-z_]\w*={_VALUE}(?:\s+[A-Za-z_]\w*={_VALUE})*(?:\s+#.*)?\s*")
_BRANCHES = re.compile(r"\s*(if|case|for|while)\b")


@dataclass(frozen=True)
class Caches:
    known: dict[str, str]
    unknown: set[str]
    """The variables that ``setup`` sets to something that only the job can work out."""


def hub_home() -> Path:
    """As huggingface_hub would find it now. Its own constant is fixed when it is imported."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    return Path(home).expanduser()


def hub_cache() -> Path:
    """Where the models lie."""
    return Path(os.environ.get("HF_HUB_CACHE") or hub_home() / "hub").expanduser()


def follow_caches(site: Site) -> None:
    """Sets this process's variables, which the job inherits."""
    token = hub_home() / "token"
    os.environ.update(caches_of(site).known)
    # `hf auth login` keeps its token in HF_HOME, so another HF_HOME would log the user out.
    if os.path.isfile(token) and not os.path.isfile(hub_home() / "token"):
        os.environ.setdefault("HF_TOKEN_PATH", str(token))


def caches_of(site: Site) -> Caches:
    """The script exports ``env`` after ``setup``, so ``env`` wins."""
    lines = [line for line in setup_lines(site) if not line.lstrip().startswith("#")]
    named = {name for line in lines for name in _SETS_CACHE.findall(line)}
    variables = _after_assignments(lines) if named else {}
    known = {name: variables[name] for name in named if name in variables}
    known |= {name: site.env[name] for name in _NAMES if name in site.env}
    return Caches(known, named - known.keys())


def caches_set_by(script: Path) -> set[str]:
    """In a file that ``setup`` sources."""
    try:
        lines = script.read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {name for line in lines for name in _SETS_CACHE.findall(line.partition("#")[0])}


def setup_lines(site: Site) -> Iterator[str]:
    for entry in site.setup:
        yield from entry.splitlines()


def _after_assignments(lines: list[str]) -> dict[str, str]:
    """Only lines that do nothing but assign are run here. What other lines assign becomes unknown."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "BASH_ENV"))}
    branched = False
    for line in lines:
        branched = branched or bool(_BRANCHES.match(line))
        names = _ASSIGNED.findall(line.partition(" #")[0])
        values = _evaluate(line, names, variables) if _ONLY_ASSIGNS.fullmatch(line) and not branched else {}
        variables = {name: value for name, value in variables.items() if name not in names} | values
    return variables


def _evaluate(line: str, names: list[str], variables: dict[str, str]) -> dict[str, str]:
    """Empty where the line needs a variable that is not set here."""
    report = "printf '%s\\0'" + "".join(f' "${{{name}-}}"' for name in names)
    command = ["/bin/bash", "--norc", "-euc", f"{line}\n{report}"]
    done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        return {}
    values = os.fsdecode(done.stdout).split("\0")
    return {name: value for name, value in zip(names, values, strict=False) if value}
