"""The hook that chooses and weighs prompts, and the one that tp ships."""

import ast
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from tp.config.schema import Context, Section, setting
from tp.data.example import Example
from tp.errors import InputError, closest, suggest
from tp.extend.signatures import methods_of
from tp.rl.code import Code, CodeConfig, read_class

_HOOKS = ("choose", "observe", "weigh", "metrics")


class Curriculum:
    """A run has one instance, on its first rank. A prompt's ``key`` is the same in every epoch and every run."""

    state: dict[str, Any]
    """JSON values, which checkpoints keep. It starts empty, unless the constructor sets it."""

    def choose(self, key: str, example: Example) -> float:
        """The chance that the prompt is sampled, now that its turn has come. True and False will do."""
        return 1.0

    def observe(self, key: str, example: Example, results: Sequence[Mapping[str, float]]) -> None:
        """Gets the metrics of each scored response, such as ``reward``, ``reward/math`` and ``response_length``."""

    def weigh(self, key: str, example: Example) -> float:
        """The factor on the policy's loss for that prompt, once its results have been observed."""
        return 1.0

    def metrics(self) -> Mapping[str, float]:
        """They are logged with each step, under ``train/curriculum/``."""
        return {}


class RetireSolvedOptions(Section):
    metric: str = setting("reward", "What says that a response is right: reward, or one part such as reward/math.")
    threshold: float = setting(1.0, "A prompt is solved where its group's mean of that is at least this.")
    patience: int = setting(1, "How many times in a row it must be solved before it retires.", ge=1)
    revisit: float = setting(0.0, "The chance that a retired prompt is sampled. It returns if it fails.", ge=0, le=1)


class RetireSolved(Curriculum):
    """Its state has, for each prompt that was solved the last time, how many times in a row it was."""

    def __init__(self, options: RetireSolvedOptions) -> None:
        self._options = options

    def choose(self, key: str, example: Example) -> float:
        is_retired = self.state.get(key, 0) >= self._options.patience
        return self._options.revisit if is_retired else 1.0

    def observe(self, key: str, example: Example, results: Sequence[Mapping[str, float]]) -> None:
        metric = self._options.metric
        if metric not in results[0]:
            raise InputError(f"the curriculum's metric {metric} is not logged; {suggest(metric, results[0])}")
        if fmean(result.get(metric, 0.0) for result in results) >= self._options.threshold - 1e-9:
            self.state[key] = self.state.get(key, 0) + 1
        else:
            self.state.pop(key, None)

    def metrics(self) -> Mapping[str, float]:
        return {"retired": sum(times >= self._options.patience for times in self.state.values())}


class CurriculumConfig(CodeConfig):
    folder = "common/curricula"
    built_in = ("retire_solved",)
    name: str = setting(..., "retire_solved, common/curricula/FILE.py:CLASS, or package.module:CLASS.")

    def start(self, context: Context) -> Curriculum:
        if self.name in self.built_in:
            curriculum: Any = RetireSolved(RetireSolvedOptions.model_validate(self.options))
        else:
            curriculum = self.load(context)()
        if not isinstance(curriculum, Curriculum):
            raise InputError(f"{self.name} is no curriculum; derive it from tp.Curriculum")
        vars(curriculum).setdefault("state", {})
        return curriculum

    def _read(self, context: Context) -> Code:
        code = read_class(self.name, self.folder, context)
        assert isinstance(code.node, ast.ClassDef)
        place = f"{code.where}:{code.node.lineno}: {code.node.name}"
        if not code.node.bases:
            raise InputError(f"{place} is no curriculum; derive it from tp.Curriculum")
        methods = methods_of(code.node)
        used = {node.attr for node in ast.walk(code.node) if isinstance(node, ast.Attribute)}
        for name in sorted(methods.keys() - used - set(_HOOKS)):
            if not name.startswith("_") and (meant := closest(name, [one for one in _HOOKS if one not in methods])):
                raise InputError(f"{place} has a method {name}, which nothing calls; did you mean {meant}?")
        if not (code.inherits or methods.keys() & set(_HOOKS)):
            raise InputError(f"{place} would do nothing; give it one of the methods {', '.join(_HOOKS)}")
        return code

    def _built_in_options(self) -> type[Section]:
        return RetireSolvedOptions
