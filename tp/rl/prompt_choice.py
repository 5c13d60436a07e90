"""Runs a curriculum on the first rank, for all ranks."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tp.config.schema import Context
from tp.data.example import Example
from tp.data.order import draw
from tp.device import world
from tp.errors import InputError
from tp.loop.data_loader import DataLoader
from tp.loop.group_stream import Prompt
from tp.rl.curriculum import CurriculumConfig
from tp.rl.state import saved_copy
from tp.runs.log import say

Results = Sequence[Mapping[str, float]]


def prompt_key(example: Example) -> str:
    asked = example.messages or example._task  # rows that are only seeds get new ones in each epoch
    content = json.dumps([asked, example.answer, dict(example.extra)], sort_keys=True, default=str)
    return f"{draw(content):016x}"


class PromptChoice:
    """A `RowChooser`. Every rank makes the same calls."""

    def __init__(self, config: CurriculumConfig, context: Context, seed: int) -> None:
        self._name = config.name
        self._seed = seed
        self._curriculum = config.start(context)
        self._passed_over = 0
        self._has_checked_state = False

    def choose(self, loader: DataLoader[Any], count: int) -> tuple[list[int], int]:
        chosen = self._choose(loader, count) if world.rank() == 0 else ([], 0)
        return world.from_first(chosen, world.size())

    def observe(self, groups: Sequence[tuple[Prompt, Results]]) -> dict[int, float]:
        """Takes this rank's groups. Returns the weight of each group of the step, by its prompt's number."""
        ours = [(prompt.number, prompt.example, results) for prompt, results in groups if results]
        everyones = sorted((one for theirs in world.to_first(ours) for one in theirs), key=lambda one: one[0])
        for _, example, results in everyones:
            self._curriculum.observe(prompt_key(example), example, results)
        if everyones and not self._has_checked_state:  # long before the first checkpoint
            self._has_checked_state = bool(self.state()["state"])
        weights = {number: self._ask("weigh", example, math.inf) for number, example, _ in everyones}
        return world.from_first(weights, world.size())

    def metrics(self) -> dict[str, float]:
        """Only the first rank's are right."""
        own = {"passed_over": self._passed_over, **self._curriculum.metrics()}
        return {f"curriculum/{name}": float(value) for name, value in own.items()}

    def state(self) -> Any:
        copy = saved_copy(self._curriculum.state, f"the state of {self._name}")
        return {"name": self._name, "state": copy, "passed_over": self._passed_over}

    def restore(self, saved: Any) -> None:
        if saved and saved["name"] == self._name:
            self._curriculum.state = saved["state"]
            self._passed_over = saved["passed_over"]
        elif world.rank() == 0:
            say(f"the curriculum {self._name} starts with no state, since the checkpoint had another or none")

    def _choose(self, loader: DataLoader[Any], count: int) -> tuple[list[int], int]:
        chosen: list[int] = []
        position = after_last = loader.position
        while len(chosen) < count and loader.reaches(position):
            if position - after_last == len(loader.rows) and not self._takes_any(loader):
                position = after_last  # groups that are in flight may yet change its mind
                break
            if draw(self._seed, "curriculum", position) < self._ask("choose", loader.example(position), 1) * 2**64:
                chosen.append(position)
                after_last = position + 1
            position += 1
        if not chosen and loader.position == 0:
            raise InputError(f"the curriculum {self._name} chooses none of the {len(loader.rows)} prompts; fix it")
        self._passed_over += position - loader.position - len(chosen)
        return chosen, position

    def _takes_any(self, loader: DataLoader[Any]) -> bool:
        if any(self._ask("choose", loader.rows[index], 1) for index in range(len(loader.rows))):
            return True
        say(f"the curriculum {self._name} chooses none of the prompts any more, so the run ends with those in hand")
        return False

    def _ask(self, method: str, example: Example, most: float) -> float:
        answer = getattr(self._curriculum, method)(prompt_key(example), example)
        if not (hasattr(answer, "__float__") and math.isfinite(answer) and 0 <= answer <= most):
            wanted = "from 0 to 1" if most == 1 else "of 0 or more"
            raise InputError(f"{self._name}: {method} gave {answer!r} for {example.origin}; return a number {wanted}")
        return float(answer)
