"""Tasks: named rows with rewards, an environment and limits of their own. A run without names is one task."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from tp.config.schema import Context, Finding, Section, setting
from tp.data.config import PromptData
from tp.data.rows import BadRow, as_text, column_name, is_empty
from tp.data.source_config import SourceConfig
from tp.envs.config import EnvironmentConfig
from tp.errors import suggest
from tp.rewards.config import RewardConfig

_NAME = r"^\w[\w.+@ -]*(?:/\w[\w.+@ -]*)*$"
_RESERVED = ("base", "critic", "curriculum", "env", "own", "reward")
"""Metrics have these in the place of a task's name."""
_OWN = ("rewards", "environment", "max_new_tokens", "stop_strings")


def name_fault(name: str) -> str | None:
    if not re.fullmatch(_NAME, name):
        return f"{name!r:.60} cannot name a task; use letters, digits, spaces and . _ + @ - /"
    if name.partition("/")[0] in _RESERVED:
        return f"metrics already use {name.partition('/')[0]}, so it cannot name a task; choose another"
    return None


class TaskSettings(Section):
    name: str | None = setting(None, "The task's name, under which its metrics are logged.", min_length=1)
    like: str | None = setting(None, "Another task, whose settings hold where this one has none.", min_length=1)
    rewards: list[RewardConfig] | None = setting(None, "The task's rewards; null is the run's.")
    environment: EnvironmentConfig | None = setting(None, "The task's environment; null is the run's.")
    max_new_tokens: int | None = setting(None, "The task's longest response; null is the run's.", ge=1)
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = setting(
        None, "Texts that end the task's responses, besides the run's."
    )

    def check(self, context: Context) -> Iterable[Finding]:
        if self.name is not None and (fault := name_fault(self.name)):
            yield Finding("name", fault)
        if self.name is None and (own := [key for key in ("like", *_OWN) if getattr(self, key) is not None]):
            yield Finding(own[0], "is a task's setting, so the source needs a name; give it one")

    def miniature(self) -> dict[str, Any]:
        return {"max_new_tokens": None}


class ListedTask(TaskSettings):
    name: str = setting(..., "The task's name, under which its metrics are logged.", min_length=1)
    values: list[str] = setting([], "What else stands for it in the column task_key.")


class TaskSource(TaskSettings, SourceConfig):
    task_key: str | None = setting(None, "The column that names each row's task, such as data_source.", min_length=1)
    num_seeds: int | None = setting(
        None, "In place of a file: this many rows that are only seeds, for an environment.", ge=1, le=10**6
    )
    _tasks: dict[str, str] | None = PrivateAttr(None)
    """By the values of that column. None takes any value as a name."""

    def check(self, context: Context) -> Iterable[Finding]:
        yield from TaskSettings.check(self, context)
        if self.name and self.task_key:
            yield Finding("task_key", "names each row's task, and name gives all rows one; keep one of them")
        if self.num_seeds and (self.data_path or self.dataset_name or self.task_key):
            yield Finding("num_seeds", "takes the place of data; remove it, or data_path, dataset_name and task_key")
        elif self.num_seeds and not self.name:
            yield Finding("num_seeds", "needs a name; for a run with only an environment, write data: null")
        yield from SourceConfig.check(self, context)

    def miniature(self) -> dict[str, Any]:
        return {"max_new_tokens": None, "num_seeds": self.num_seeds and min(self.num_seeds, 64)}

    def _blank_rows(self) -> int:
        return self.num_seeds or 0

    def _mixes_tasks(self) -> bool:
        return self.task_key is not None

    def _task_of(self, row: Mapping[str, Any]) -> str:
        if self.task_key is None:
            return self.name or ""
        spelled = {column_name(name): cell for name, cell in row.items()}
        cell = row.get(self.task_key, spelled.get(column_name(self.task_key)))
        if is_empty(cell):
            raise BadRow(f"has no {self.task_key!r}, which task_key names; it has {', '.join(map(repr, row))}")
        value = as_text(cell).strip()
        if self._tasks is None:
            if fault := name_fault(value):
                raise BadRow(f"{fault}, or list the value under a task in data.tasks")
            return value
        if value not in self._tasks:
            raise BadRow(f"its {self.task_key} is {value!r:.60}, which data.tasks lacks; {suggest(value, self._tasks)}")
        return self._tasks[value]

    def _identity(self) -> object:
        return self, self._tasks


@dataclass(frozen=True)
class TaskSpec:
    """With all that it inherits."""

    name: str
    rewards: Sequence[RewardConfig]
    environment: EnvironmentConfig | None
    max_new_tokens: int | None = None
    stop_strings: Sequence[str] = ()
    key: str = ""
    """Where the config first names it, with a dot at the end."""


class TaskData(PromptData):
    train: TaskSource | list[TaskSource] = setting(..., "The training data: one source, or a list of them.")  # type: ignore[assignment]
    validation: TaskSource | list[TaskSource] | None = setting(  # type: ignore[assignment]
        None, "The validation data: one source, or a list of them."
    )
    tasks: list[ListedTask] = setting([], "The tasks that a source's task_key chooses among.")

    def sources(self, part: Literal["train", "validation"]) -> dict[str, SourceConfig]:
        sources = super().sources(part)
        for source in sources.values():
            assert isinstance(source, TaskSource)
            if self.tasks and source.task_key:
                names = {task.name: task.name for task in self._named().values() if task.name}
                source._tasks = names | {value: task.name for task in self.tasks for value in task.values}
        return sources

    def check(self, context: Context) -> Iterable[Finding]:
        named = self._named()
        names = [task.name for task in named.values() if task.name]
        first: dict[tuple[str | None, str], tuple[str, Any]] = {}
        for key, task in named.items():
            if task.like is not None and task.like not in (others := {*names} - {task.name}):
                yield Finding(f"{key}.like", f"there is no other task {task.like}; {suggest(task.like, others)}")
            elif task.like and any(one.like for one in named.values() if one.name == task.like):
                yield Finding(f"{key}.like", f"{task.like} is itself like another task; name that one")
            for own in [own for own in ("like", *_OWN) if getattr(task, own) is not None]:
                where, value = first.setdefault((task.name, own), (key, getattr(task, own)))
                if value != getattr(task, own):
                    fix = f"give this one another name, and like: {task.name}"
                    yield Finding(f"{key}.{own}", f"data.{where} gives the task {task.name} other ones; {fix}")
        if self.tasks and not any(source.task_key for source in self._written_sources().values()):
            used = {name for source in self._written_sources().values() for name in (source.name, source.like)}
            for key, task in named.items():
                if task.name not in used:
                    yield Finding(key, "does nothing, since no source has a task_key or this name", warning=True)
        values = [value for task in self.tasks for value in task.values]
        for value in sorted({value for value in values if values.count(value) > 1}):
            yield Finding("tasks", f"the value {value} stands for two tasks; keep it under one")
        yield from super().check(context)

    def specs(self, default: TaskSpec) -> dict[str, TaskSpec]:
        """Those that rows can have, by name. The name "" is for rows that have none, or one that is not listed."""
        named, sources = self._named(), self._written_sources().values()
        by_column = any(source.task_key for source in sources)
        used = {source.name for source in sources}
        specs = {}
        if any(not source.name and not (source.task_key and self.tasks) for source in sources):
            specs[""] = default
        for key, task in named.items():
            if task.name and task.name not in specs and (by_column or task.name in used):
                same = [one for one in named.values() if one.name == task.name]
                same += [one for one in named.values() if one.name in [first.like for first in same]]
                given = {own: getattr(one, own) for one in same[::-1] for own in _OWN if getattr(one, own) is not None}
                specs[task.name] = replace(default, name=task.name, key=f"data.{key}.", **given)
        return specs

    def _written_sources(self) -> dict[str, TaskSource]:
        found: dict[str, TaskSource] = {}
        for part, given in (("train", self.train), ("validation", self.validation or [])):
            found |= {f"{part}.{i}": one for i, one in enumerate(given)} if isinstance(given, list) else {part: given}
        return found

    def _named(self) -> dict[str, TaskSettings]:
        listed: dict[str, TaskSettings] = {f"tasks.{i}": task for i, task in enumerate(self.tasks)}
        return listed | {key: source for key, source in self._written_sources().items() if source.name}


def task_specs(
    data: PromptData | None, rewards: Sequence[RewardConfig], environment: EnvironmentConfig | None
) -> dict[str, TaskSpec]:
    """From a section's keys of those names."""
    default = TaskSpec("", rewards, environment)
    return data.specs(default) if isinstance(data, TaskData) else {"": default}


def spec_of(specs: Mapping[str, TaskSpec], name: str) -> TaskSpec:
    return specs[name] if name in specs else specs[""]
