"""The job of `tp eval`: samples with vLLM, scores with the rewards, and keeps every sample."""

from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tp.data.by_task import by_task
from tp.data.order import draw
from tp.data.splits import Rows, open_data
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.envs.tasks import blank_data, task_of
from tp.errors import InputError, Interrupted
from tp.extend.environment import Task
from tp.inference.inbox import Scoring
from tp.inference.sampler import GroupRequest, LocalSampler
from tp.loop.data_loader import DataLoader
from tp.loop.group_stream import Prompt
from tp.process.futures import then
from tp.results.engines import start_sampler
from tp.results.reporting import report_sets
from tp.results.settings import EvalConfig, settings
from tp.results.tasks import Evaluation, label_of
from tp.results.weights import FrozenPolicy, Weights
from tp.rewards.failures import say_failures
from tp.rewards.pass_rates import summary
from tp.rewards.scorer import Score
from tp.rewards.tracebacks import log_traceback
from tp.rollout.episode import Episode
from tp.rollout.tasks import RunningTask, Tasks
from tp.runs.evaluations import VALIDATION, ScoredSet
from tp.runs.job import Job

_IN_FLIGHT = 2048
"""Samples that a rank holds at one time."""
_MEASURE = ("rewards", "eval.pass_mark", "eval.correct")


def run(job: Job) -> None:
    task = Evaluation.of(job.dir)
    world.start(job.device)
    config, context = settings(task, job.world_size, on_node=True)
    policy, options = config.policy, config.eval
    checkpoints = [Weights.of(subject) for subject in world.from_first(task.subjects(), job.world_size)]
    checkpoints = [replace(weights, overrides=policy.hf_config_overrides) for weights in checkpoints]
    for weights in checkpoints:
        weights.require_sound(job.rank, job.world_size)
    first = checkpoints[0]
    tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, context)
    splits = open_data(config.data, context, seed=_training_seed(first)) if config.data else blank_data(options.limit)
    rows = splits.train if task.files else splits.validation
    if rows is None:
        raise InputError("the run has too few rows to hold any out; give some with --data FILE")
    sets = by_task(rows) if any(example._task for example in splits.kinds) else {"": rows}
    temperature = float(options.samples > 1) if options.temperature is None else options.temperature
    generation = policy.generation.model_copy(update={"temperature": 1.0, "val_temperature": temperature})
    job.rewind(-1)
    with Tasks(config.tasks(), config.scoring, context, partial(log_traceback, job)) as tasks:
        sampler = start_sampler(job, first, tokenizer, generation, policy.max_total_sequence_length, policy.precision)
        scoring = _Scoring(job, config, sampler, tasks)
        base = {name: scoring.score(own, first.step, f"eval/base/{name}") for name, own in sets.items() if task.base}
        by_step: dict[int, list[ScoredSet]] = {}
        for number, weights in enumerate(checkpoints, 1):
            sampler.policy = FrozenPolicy(weights.trained(), weights.shape, updates=number)
            by_step[weights.step] = [
                _described(task, config, name).but(
                    figures=scoring.score(own, weights.step, f"eval/{name}"), base=base.get(name, {})
                )
                for name, own in sets.items()
            ]
            report_sets(job, task.subject, by_step)


def _described(task: Evaluation, config: EvalConfig, name: str) -> ScoredSet:
    """Under other rewards it is another set, or one curve would mix two measures."""
    measure = "".join(f" {one}" for one in task.overrides if one.startswith(_MEASURE))
    if file := task.files.get(name):
        return ScoredSet(name=name, label=name or label_of(Path(file).stem), source=file + measure, figures={})
    played = task.environment and config.environment and config.environment.name
    label = name or label_of((played or VALIDATION).rpartition(":")[2])
    return ScoredSet(name=name, label=label, source=(played or name or VALIDATION) + measure, figures={})


@dataclass(frozen=True)
class _Scoring:
    """Every rank makes the same calls."""

    job: Job
    config: EvalConfig
    sampler: LocalSampler
    tasks: Tasks

    def score(self, rows: Rows, step: int, split: str) -> dict[str, float]:
        job, sampler, size = self.job, self.sampler, self.config.eval.samples
        split = split.rstrip("/")
        loader = DataLoader(rows, sampler.limits.prompt)
        limit = self.config.eval.limit or len(rows)
        batch = max(1, _IN_FLIGHT // size) * job.world_size
        correct: list[int] = []
        unscored = Counter[str]()
        values: dict[str, list[float]] = defaultdict(list)
        while len(correct) < limit and (prompts := loader.take(min(batch, limit - len(correct)))) is not None:
            scoring = Scoring(partial(self._score_group, len(prompts) * size))
            groups = list(map(self._request, prompts))
            scored = sampler.submit(self.tasks.work(sampler), groups, validation=True, scoring=scoring).result()
            played = list(zip(prompts, scored, strict=True))
            self.tasks.check([(prompt.example, [episode for episode, _ in group]) for prompt, group in played])
            mine = [
                [self._record(prompt, episode, score, split) for episode, score in group] for prompt, group in played
            ]
            everyones = [group for theirs in world.gather(mine) for group in theirs]
            everyones.sort(key=lambda group: group[0][0]["row"])
            job.log_samples(step, (sample for group in everyones for sample, _ in group))
            for group in everyones:
                correct.append(sum(sample["correct"] for sample, _ in group))
                unscored.update(sample["error"] for sample, numbers in group if "reward" not in numbers)
                for name, value in (item for _, numbers in group for item in numbers.items()):
                    values[name].append(value)
            if world.anyone(job.stop_requested()):
                raise Interrupted
        if job.rank == 0:
            say_failures(step, split, "samples could not be scored, and are not correct", unscored, len(correct) * size)
        averages = {name: fmean(some) for name, some in values.items()}
        return summary(correct, size) | averages | {"prompts": len(correct), "dropped_rows": loader.dropped}

    def _request(self, prompt: Prompt) -> GroupRequest:
        options, running = self.config.eval, self.tasks.of(prompt.example)
        task = task_of(prompt.example, options.seed, True, prompt.number)
        seeds = [draw(options.seed, prompt.number, i) for i in range(options.samples)]
        entries = running.requests(prompt.example, prompt.tokens, task, seeds, self.sampler.limits.tokenizer)
        return GroupRequest(prompt.number, entries, len(prompt.tokens), (running, task))

    def _score_group(
        self, count: int, label: tuple[RunningTask, Task], episodes: list[Episode]
    ) -> Future[list[tuple[Episode, Score]]]:
        running, task = label
        return then(running.score(task, episodes, count), lambda scores: list(zip(episodes, scores, strict=True)))

    def _record(
        self, prompt: Prompt, episode: Episode, score: Score, split: str
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The sample as it is kept, and the numbers that are averaged.

        One without a reward is not correct. To drop it would compare two models on different rows, and flatter the
        one whose answers cannot be read.
        """
        running = self.tasks.of(prompt.example)
        texts = episode.transcript()
        numbers = episode.numbers() if running.environment else {}
        if not running.environment:
            texts = {"prompt": self.sampler.limits.tokenizer.decode(prompt.tokens), "completion": episode.turns[0].text}
        if episode.end != "error":
            numbers |= {"truncated": episode.truncated, "reward_errors": score.error is not None}
        if not score.left_out:
            numbers |= {"reward": score.total}
        correct = not score.left_out and self._is_correct(running, episode, score)
        sample = {"split": split, "row": prompt.number, **texts, "answer": prompt.example.answer}
        sample |= {"reward": numbers.get("reward"), "correct": correct, "error": score.error}
        return sample | {"truncated": episode.truncated}, numbers

    def _is_correct(self, task: RunningTask, episode: Episode, score: Score) -> bool:
        options = self.config.eval
        mark = options.pass_mark
        if mark is None and (options.correct == "answer" or not task.guesses_marks):
            verdict = task.is_correct(episode, score)
            if verdict is not None:
                return verdict
        if mark is None:
            weights = [entry.weight for name, entry in task.rewards.items() if name in score.parts or not score.parts]
            mark = sum(max(0, weight) for weight in weights) if weights else 1
        return score.total >= mark - 1e-9


def _training_seed(weights: Weights) -> int:
    """It chose the rows that the run held out."""
    return int(weights.checkpoint.state["seed"]) if weights.checkpoint else 0
