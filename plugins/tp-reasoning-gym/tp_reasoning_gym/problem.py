"""One generated problem, and one reply to it."""

import ast
import re
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

from tp import Action, Observation, Outcome, Task

# These tasks' scorers hand the answer to Python's eval, outside any sandbox.
BY_EVAL = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
BY_SYMPY = ("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration")
_DATA = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.UnaryOp, ast.USub)
_FUNCTION = r"a?(?:sin|cos|tan|sec|csc|cot)h?|arc(?:sin|cos|tan)|exp|log|ln|sqrt|pi|Abs"
_FORMULA = re.compile(rf"(?:[\d\s+*/^()-]|\.(?!\s*[A-Za-z])|(?:{_FUNCTION}|[A-Za-z])(?![A-Za-z]))*")


class Problem:
    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        system_prompt: str | None,
        answer_pattern: str | None,
        partial_credit: bool,
    ) -> None:
        self._name = name
        self._config = config
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._pattern = answer_pattern
        self._partial_credit = partial_credit

    def reset(self, task: Task) -> Observation:
        self._dataset = reasoning_gym.create_dataset(self._name, seed=task.seed, size=1, **self._config)
        self._entry = self._dataset[0]
        return Observation([*self._system, {"role": "user", "content": self._entry["question"]}])

    def step(self, action: Action) -> Outcome:
        """Without tags, the whole reply after any thinking is the answer."""
        reply = action.text.rpartition("</think>")[2].partition("<think>")[0]
        tagged = self._marked_answer(reply)
        answer = reply.strip() if tagged is None else tagged
        score = float(self._dataset.score_answer(answer, self._entry)) if is_inert(self._name, answer) else 0.0
        reward = score if self._partial_credit else float(score >= 1)
        return Outcome(reward, reason=f"the answer is {self._entry['answer']}", metrics={"tagged": tagged is not None})

    def _marked_answer(self, reply: str) -> str | None:
        if self._pattern is None:
            return extract_answer(reply)
        matches = re.findall(self._pattern, reply)
        return matches[-1] if matches else None


def is_inert(task: str, answer: str) -> bool:
    """Whether the task's scorer can read it without running a program."""
    if task in BY_SYMPY:
        return _FORMULA.fullmatch(answer) is not None
    if task not in BY_EVAL:
        return True
    try:
        tree = ast.parse(answer.strip(), mode="eval")
    except (SyntaxError, ValueError):
        return True
    return all(isinstance(node, _DATA) for node in ast.walk(tree))
