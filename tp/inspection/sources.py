"""What the source of a lab's reward or environment shows, and trying it here would not."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tp.config.schema import Context, Finding
from tp.envs.config import EnvironmentConfig
from tp.rewards.config import RewardConfig


def source_findings(key: str, config: RewardConfig | EnvironmentConfig, context: Context) -> Iterator[Finding]:
    code = config.find(context)[0].function if isinstance(config, RewardConfig) else config.find(context)[0].factory
    path, _, name = code.rpartition(":")
    if not path.endswith(".py"):
        return
    trees = _with_its_imports(Path(path), context.lab)
    for file, tree in trees.items():
        for package in sorted({module.partition(".")[0] for module in _imports(tree)} - {"common"}):
            is_left_behind = _module_file(package, context.lab) and not _module_file(package, file.parent)
            if is_left_behind and not _is_installed(package):
                fix = f"move it into common/, and import it as common.{package}"
                yield Finding(
                    key, f"{file.name} imports {package}, which is in the lab but not in a job's snapshot; {fix}"
                )
    if isinstance(config, EnvironmentConfig) and _never_ends(name, trees, Path(path)):
        message = f"{name} never returns an Outcome, so its episodes only run out of turns, and success ends none"
        yield Finding(key, message, warning=True)


def reads_answer(function: str) -> bool:
    """Of a reward in a file."""
    file, _, name = function.rpartition(":")
    own = [node for node in ast.parse(Path(file).read_bytes()).body if getattr(node, "name", None) == name]
    return any(isinstance(node, ast.Attribute) and node.attr == "answer" for one in own for node in ast.walk(one))


def _with_its_imports(first: Path, lab: Path) -> dict[Path, ast.Module]:
    """And those of the files beside it and in common/ that it imports."""
    trees: dict[Path, ast.Module] = {}
    waiting = [first]
    while waiting:
        file = waiting.pop()
        with suppress(SyntaxError, ValueError, OSError):  # importing it says what is wrong
            if file.is_file() and file not in trees:
                trees[file] = ast.parse(file.read_bytes())
                for module in _imports(trees[file]):
                    found = _module_file(module, lab if module.startswith("common.") else file.parent)
                    waiting += [found] if found else []
    return trees


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from [node.module] if node.module else []
            yield from (prefix + alias.name for alias in node.names)


def _module_file(module: str, folder: Path) -> Path | None:
    path = folder / module.replace(".", "/")
    if (file := path.with_name(f"{path.name}.py")).is_file():
        return file
    return path if any(path.glob("*.py")) else None


def _is_installed(package: str) -> bool:
    """A node finds it too, as where the lab itself is installed in editable mode."""
    with suppress(ImportError, ValueError):
        return find_spec(package) is not None
    return False


def _never_ends(name: str, trees: dict[Path, ast.Module], file: Path) -> bool:
    own = [node for node in trees[file].body if isinstance(node, ast.ClassDef) and node.name == name]
    inherits = any(not ast.unparse(base).endswith("Env") for node in own for base in node.bases)
    calls = [ast.unparse(node.func) for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return bool(own) and not inherits and not any(call.endswith("Outcome") for call in calls)
