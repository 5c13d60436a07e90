"""Registers Reasoning Gym's tasks. Importing it takes seconds, so their names are read from its source."""

import re
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from tp import Context, Environment, Finding, Section, hookimpl, setting

_NAME = re.compile(rb'^DATASET_NAME = "(\w+)"', re.M)


class Options(Section):
    config: dict[str, Any] = setting({}, "The task's own settings, such as max_digits.")
    system_prompt: str | None = setting(
        "Give your final answer between <answer> and </answer>.", "It comes before each question; null is none."
    )
    answer_pattern: str | None = setting(None, "A regular expression whose last match is the answer, in place of tags.")
    partial_credit: bool = setting(True, "Take the task's own score. With false, only a full score counts.")

    def check(self, context: Context) -> Iterable[Finding]:
        for key in sorted(self.config.keys() & {"seed", "size"}):
            yield Finding(f"config.{key}", "is set by tp, which draws a new problem for each row; remove it")
        try:
            if re.compile(self.answer_pattern or "").groups > 1:
                yield Finding("answer_pattern", "has several groups; keep the answer's, and write the others as (?:…)")
        except re.error as error:
            yield Finding("answer_pattern", f"is not a regular expression: {error}")


@hookimpl
def tp_environments() -> list[Environment]:
    source = Path(str(distribution("reasoning-gym").locate_file("reasoning_gym")))
    names = [name.decode() for file in source.rglob("*.py") for name in _NAME.findall(file.read_bytes())]
    return [
        Environment(
            name=f"reasoning-gym/{name}",
            summary=f"Reasoning Gym's {name}",
            factory="tp_reasoning_gym.problem:Problem",
            options="tp_reasoning_gym:Options",
            arguments={"name": name},
        )
        for name in sorted(names)
    ]
