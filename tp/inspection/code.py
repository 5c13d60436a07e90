"""The user's rewards and environment, imported in child processes and tried on a few rows."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, islice

from tp.config.schema import Context, Finding
from tp.data.example import Example
from tp.envs.calls import Calls, Reply
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import EnvironmentPool
from tp.envs.tasks import task_of
from tp.errors import InputError
from tp.extend.environment import Action, Observation
from tp.extend.reward import Completion
from tp.inspection.probes import right_replies, wrong_replies
from tp.inspection.sources import reads_answer
from tp.rewards.config import RewardConfig
from tp.rewards.pool import RewardPool
from tp.rewards.scorer import Result
from tp.rewards.worker import Spec

_LOADING_SECONDS = 20
_CALL_SECONDS = 3
_SCORING_SECONDS = 1.5
_OF_THIS_MACHINE = re.compile(
    r"cuda|nvidia|gpu|connect|unreachable|timed? ?out|took over|no (result|answer) within|process died|URLError|"
    r"HTTP|Memory|pip install 'tp-slurm|no sandbox|KeyError: '(?-i:[A-Z_]{4,})'",
    re.IGNORECASE,
)
"""Failures that a compute node might not have. The last is an environment variable."""
_OF_THIS_PYTHON = re.compile(r"ModuleNotFoundError|ImportError|FileNotFoundError|pip install")
COMPARING = ("math", "exact_match")


def failure(key: str, message: str, cause: str, *, nodes_differ: bool) -> Finding:
    """``nodes_differ`` where the profile gives the nodes another Python, a container or modules."""
    if _OF_THIS_MACHINE.search(cause) or (nodes_differ and _OF_THIS_PYTHON.search(cause)):
        return Finding(key, f"{message}; that was on this machine, and a node may do better", warning=True)
    return Finding(key, message)


@dataclass
class RewardScores:
    findings: list[Finding] = field(default_factory=list)
    right: list[list[float]] = field(default_factory=list)
    """For each row that was tried, the score of each right reply."""
    wrong: list[list[float]] = field(default_factory=list)
    reads_answer: bool = False
    inapplicable: list[Example] = field(default_factory=list)
    """The rows for which it gave only None."""
    never_applies: bool = False
    """It gave nothing else for any row."""


class RewardTrial:
    """Its process starts at once, and imports while the data is read."""

    def __init__(self, key: str, config: RewardConfig, context: Context, *, nodes_differ: bool) -> None:
        self._key = key
        self._config = config
        self._context = context
        self._nodes_differ = nodes_differ
        self._reward, options = config.load(context)
        spec = Spec(
            self._reward.function, options, self._reward.group, min(_CALL_SECONDS, config.timeout_seconds or 10)
        )
        self._pool = RewardPool(config.name, spec, size=1, concurrency=16)

    def close(self) -> None:
        self._pool.close()

    def run(self, rows: Sequence[Example], group_size: int) -> RewardScores:
        if not self._pool.has_loaded(within=_LOADING_SECONDS):
            return RewardScores([Finding(self._key, f"is unchecked: it took over {_LOADING_SECONDS} s to load", True)])
        try:
            self._pool.wait_until_loaded()
        except InputError as error:
            cause = str(error).partition("cannot be loaded: ")[2]
            return RewardScores([failure(self._key, str(error), cause, nodes_differ=self._nodes_differ)])
        if self._config.name == "judge":  # each call costs money, and only the nodes may reach it
            return RewardScores()
        try:
            self._config.require_runnable(self._context)
        except InputError as error:
            return RewardScores([failure(self._key, str(error), str(error), nodes_differ=self._nodes_differ)])
        return self._score(rows, group_size)

    def _score(self, rows: Sequence[Example], group_size: int) -> RewardScores:
        scores = RewardScores(reads_answer=self._reads_answer())
        options = " ".join(map(str, self._config.options.values()))
        errors: list[tuple[Example, str]] = []
        ever_worked = False
        only_none = True
        unscorable = None
        deadline = time.monotonic() + _SCORING_SECONDS
        for row in rows:
            right = right_replies(row)
            replies = right + wrong_replies(row, options)
            results = self._results(replies, group_size, deadline)
            errors += [(row, result) for result in results if isinstance(result, str)]
            numbers = [result for result in results if isinstance(result, float)]
            ever_worked |= not all(isinstance(result, str) for result in results)
            if len(results) == len(replies) and all(isinstance(result, str) for result in results):
                unscorable = unscorable or errors[-1]
            if results.count(None) == len(replies):
                scores.inapplicable.append(row)
            only_none &= all(result is None for result in results)
            if len(numbers) == len(replies):
                scores.right.append(numbers[: len(right)])
                scores.wrong.append(numbers[len(right) :])
            if time.monotonic() > deadline:
                break
        scores.never_applies = bool(scores.inapplicable) and only_none
        if unscorable and ever_worked and unscorable[0].answer is None and scores.reads_answer:
            row, error = unscorable
            fix = "give such rows a source with a name and rewards of its own; see docs/tasks.md"
            scores.findings.append(Finding(self._key, f"{self._config.name} fails for {row.origin}: {error}; or {fix}"))
        elif errors:
            scores.findings.append(self._failure(*errors[0], ever_worked=ever_worked))
        return scores

    def _results(self, replies: list[Completion], group_size: int, deadline: float) -> list[Result]:
        """A slow reward gets only the first replies."""
        size = group_size if self._reward.group else 1
        results: list[Result] = []
        while len(results) < len(replies) and not (results and time.monotonic() > deadline):
            task = list(islice(cycle(replies), len(results), len(results) + size))
            outcome = self._pool.submit(task).result()
            results += [outcome] * size if isinstance(outcome, str) else outcome
        return results[: len(replies)]

    def _failure(self, row: Example, error: str, *, ever_worked: bool) -> Finding:
        place = f" for {row.origin}" if row.messages else ""
        if "KeyError" in error and row.messages:
            error += f"; besides prompt and answer, that row has the columns {list(row.extra)}"
        if ever_worked:
            message = f"{self._config.name} fails on some replies{place}: {error}"
            if self._config.on_error != "zero":
                message += "; if such a reply is wrong, return 0 for it, or give the reward on_error: zero"
            return Finding(self._key, message, warning=True)
        return failure(self._key, f"{self._config.name} fails{place}: {error}", error, nodes_differ=self._nodes_differ)

    def _reads_answer(self) -> bool:
        function = self._reward.function
        return reads_answer(function) if function.rpartition(":")[0].endswith(".py") else self._config.name in COMPARING


def environment_findings(
    key: str, config: EnvironmentConfig, row: Example, context: Context, *, nodes_differ: bool
) -> Iterator[Finding]:
    """It starts an episode, and replies once as a model that has learned nothing might."""
    environment, options = config.load(context)
    try:
        config.require_runnable(context)
        pool = EnvironmentPool(environment.name, environment.factory, options, _CALL_SECONDS, _LOADING_SECONDS)
    except InputError as error:
        yield failure(key, str(error), str(error).rpartition("cannot be loaded: ")[2], nodes_differ=nodes_differ)
        return
    with closing(pool):
        pool.start(0, task_of(row))
        first = pool.poll(_CALL_SECONDS).get(0, f"gave no answer within {_CALL_SECONDS} s")
        if not isinstance(first, Observation | Calls):
            if "no answer within" not in str(first):  # starting a container, say, may take long
                message = f"{environment.name} cannot start an episode: {first}"
                yield failure(key, message, str(first), nodes_differ=nodes_differ)
            return
        reply = Reply("0", "I am not sure.", [], False, 1, 1)
        pool.send(0, [reply] * len(first.calls) if isinstance(first, Calls) else Action(reply.content))
        second = pool.poll(_CALL_SECONDS).get(0)
        if isinstance(second, str) and "no answer within" not in second:
            message = (
                f"{environment.name} fails on the reply 'I am not sure.', and such episodes are left out: {second}"
            )
            yield Finding(key, message, warning=True)
