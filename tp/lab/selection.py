"""Which of a lab's files go into a snapshot."""

import os
import re
from pathlib import Path

from pathspec import GitIgnoreSpec

from tp.config.secrets import SECRET_TEXT

_Rules = list[tuple[Path, GitIgnoreSpec]]

_CLUTTER = GitIgnoreSpec.from_lines([".git", "__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".venv/", "*.pyc"])
_OUTPUTS = GitIgnoreSpec.from_lines(
    [f"{folder}/" for folder in ("outputs", "output", "results", "runs", "logs", "checkpoints", "wandb")]
    + ["slurm-*.out", "*.log", "*.ckpt", "*.distcp"]
)
_SECRET_NAMES = re.compile(
    r"""\.env(\..*|rc)? | .*\.(env|pem|key|p12|pfx|keytab) | id_(rsa|dsa|ecdsa|ed25519).*
    | \.(netrc|pgpass|pypirc|npmrc|git-credentials|ssh|aws)
    | (.*[._-])?(secrets?|credentials?|token|passwords?|api[_-]?keys?|service[_-]account)
      (\.(txt|json|ya?ml|toml|ini))?""",
    re.VERBOSE | re.IGNORECASE,
)


def holds_secret(file: Path) -> int | None:
    """The line of a private key or an access token near the start of the file."""
    with file.open("rb") as stream:
        start = stream.read(2**16).decode("latin-1").replace("\0", "")
    found = SECRET_TEXT.search(start)
    return start.count("\n", 0, found.start()) + 1 if found else None


def is_secret(file: Path) -> bool:
    return bool(_SECRET_NAMES.fullmatch(file.name) or holds_secret(file))


def select(root: Path, folders: list[Path], never: list[Path]) -> tuple[list[Path], dict[str, str]]:
    """The files to copy, and the paths left out with their reasons. Links are followed: their targets can change."""
    files: list[Path] = []
    left_out: dict[str, str] = {}

    def visit(folder: Path, rules: _Rules, seen: set[Path]) -> None:
        rules = rules + _rules_in(folder)
        seen = seen | {folder.resolve()}
        for path in sorted(folder.iterdir()):
            name = path.name + "/" * os.path.isdir(path)
            if _CLUTTER.match_file(name):
                continue
            if reason := _reason(path, name, rules, seen):
                left_out[str(path.relative_to(root))] = reason
            elif path.is_dir():
                visit(path, rules, seen)
            else:
                files.append(path)

    for folder in filter(Path.is_dir, folders):
        rules = [rule for parent in _up_to_repository(folder, root) for rule in _rules_in(parent)]
        # Rules that ignore the folder itself are about what git tracks; they don't ask for an empty snapshot.
        rules = [rule for rule in rules if not _ignored(folder / "any name", [rule])]
        visit(folder, rules, {path.resolve() for path in (root, *root.parents, *never)})
    return files, left_out


def _reason(path: Path, name: str, rules: _Rules, seen: set[Path]) -> str | None:
    if _SECRET_NAMES.fullmatch(path.name):
        return "looks like a secret"
    if _ignored(path, rules):
        return "in .gitignore"
    if not (os.path.isfile(path) or os.path.isdir(path)) or not os.access(path, os.R_OK):
        return "can't be read"
    if path.is_file():
        return "output" if _OUTPUTS.match_file(name) else "looks like a secret" if holds_secret(path) else None
    if path.resolve() in seen:
        return "leads back into the lab"
    if _OUTPUTS.match_file(name) and not any(path.glob("*.py")):
        return "output"
    if (path / ".nv-meta").is_dir():
        return "Energon shards, which are read in place"
    return "a model, which is read in place" if any(path.glob("*.safetensors")) else None


def _up_to_repository(folder: Path, root: Path) -> list[Path]:
    """The folders above this one whose .gitignore applies, outermost first."""
    top = next((parent for parent in (root, *root.parents) if (parent / ".git").exists()), root)
    return [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]


def _rules_in(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False  # git skips it too
    return True


def _ignored(path: Path, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(str(path.relative_to(folder)) + "/" * os.path.isdir(path)).include
        if verdict is not None:
            return verdict
    return False
