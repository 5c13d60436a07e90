"""Finds the lm-eval tasks that run the model's code, without loading them: humaneval runs code as it is imported."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def runs_code(name: str, index: Mapping[str, Any]) -> bool:
    """``name`` is a task, group or tag in lm-eval's ``index``, or a YAML file."""
    return any(config.get("unsafe_code") for config in _configs(name, index, set()))


def _configs(item: Any, index: Mapping[str, Any], seen: set[str]) -> Iterator[Mapping[str, Any]]:
    """The item's own, and those of its members. A member is a name, or a mapping that may amend a named one."""
    from lm_eval.tasks._yaml_loader import load_yaml

    members: list[Any] = []
    if isinstance(item, dict):
        yield item
        tasks = item.get("task")
        members = [item.get("group"), *(tasks if isinstance(tasks, list) else [tasks])]
    elif isinstance(item, str) and item not in seen:
        seen.add(item)
        entry = index.get(item)
        file = entry.yaml_path if entry else Path(item)
        if file and file.is_file():
            members = [load_yaml(file, resolve_func=False)]
        elif entry:
            members = sorted(entry.tags)  # of a tag, these are its tasks
    for member in members:
        yield from _configs(member, index, seen)
