"""The job of `tp eval`: samples with vLLM, scores with the rewards, and keeps every sample."""

from collections import Counter, defaultdict
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from tp.data.order import draw
from tp.data.splits import Rows, open_data
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.envs.tasks import blank_data, task_of
from tp.errors import InputError, Interrupted
from tp.extend.environment import Task
from tp.inference.batch import ContinuousBatch
from tp.inference.engine import Engine, EngineSetup
from tp.inference.inbox import Scoring
from tp.inference.limits import Limits
from tp.inference.sampler import GroupRequest, LocalSampler
from tp.loop.data_loader import DataLoader, EncodedRow
from tp.plan.choice import resolve_auto
from tp.plan.inference import plan_engines
from tp.process.futures import then
from tp.results.settings import EvalConfig, on_own_data, settings
from tp.results.statistics import summary
from tp.results.tasks import Evaluation
from tp.results.weights import FrozenPolicy, Weights
from tp.rewards.failures import say_failures
from tp.rewards.scorer import Score, Scorer
from tp.rewards.tracebacks import log_traceback
from tp.rollout.episode import Episode, score_episodes
from tp.rollout.runner import EpisodeRunner, requests_for
from tp.runs.job import Job
from tp.runs.metrics import write_evaluation

_IN_FLIGHT = 2048
"""Samples that a rank holds at one time."""


def run(job: Job) -> None:
    task = Evaluation.of(job.dir)
    device = world.start(job.device)
    config, context = settings(task, job.world_size, on_node=True)
    policy = config.policy
    options = config.eval
    weights = Weights.of(task.subject)
    weights.require_sound(job.rank, job.world_size)
    tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, context)
    splits = open_data(config.data, context, seed=_training_seed(weights)) if config.data else blank_data(options.limit)
    rows = splits.train if on_own_data(task) else splits.validation
    if rows is None:
        raise InputError("the run has too few rows to hold any out; give some with --data FILE")
    temperature = float(options.samples > 1) if options.temperature is None else options.temperature
    generation = policy.generation.model_copy(update={"temperature": 1.0, "val_temperature": temperature})
    shape, length = weights.shape, policy.max_total_sequence_length
    gpu_memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    generation = resolve_auto(generation, plan_engines(shape, world.size(), gpu_memory))
    setup = EngineSetup(
        model=weights.folder,
        tokenizer=tokenizer.folder,
        shape=shape,
        generation=generation,
        length=length,
        device=device,
        dtype=world.precision(policy.precision, device),
    )
    trained = FrozenPolicy(weights.trained(), shape, updates=1)
    step = weights.checkpoint.step if weights.checkpoint else 0
    metrics = dict[str, float]()
    job.rewind(-1)
    scorer = Scorer(config.rewards, config.scoring, context, partial(log_traceback, job))
    with scorer, EpisodeRunner(config.environment, context) as runner:
        batch = ContinuousBatch(Engine(setup, Colocation()), tokenizer, generation, job.rank)
        sampler = LocalSampler(trained, Limits(tokenizer, generation, length, job.beat), Clock(job.beat), batch)
        policies = {"eval": trained}
        if task.base:
            policies["eval/base"] = FrozenPolicy(weights.base(), shape, updates=0)
        for split, frozen in policies.items():
            sampler.policy = frozen
            found = _score(job, config, rows, sampler, scorer, runner, step, split)
            metrics |= {f"{split}/{name}": value for name, value in found.items()}
    report(job, task.subject.run, step, metrics)


def report(job: Job, run: str | None, step: int, metrics: dict[str, float]) -> None:
    """Into the evaluation's own metrics, and those of the run that it is about."""
    job.log(step, metrics)
    if job.rank == 0:
        print("\n".join(f"{name}: {value:.4g}" for name, value in metrics.items()))
        if run:
            write_evaluation(Path(run), job.dir.name, step, metrics)


def _score(
    job: Job,
    config: EvalConfig,
    rows: Rows,
    sampler: LocalSampler,
    scorer: Scorer,
    runner: EpisodeRunner,
    step: int,
    split: str,
) -> dict[str, float]:
    options, size = config.eval, config.eval.samples
    full_marks = sum(max(0, reward.weight) for reward in config.rewards) if config.rewards else 1
    mark = (full_marks if options.pass_mark is None else options.pass_mark) - 1e-9

    def record(p: EncodedRow[list[int]], episode: Episode, score: Score) -> tuple[dict[str, Any], dict[str, float]]:
        """The sample as it is kept, and the numbers that are averaged.

        One without a reward is not correct. To drop it would compare two models on different rows, and flatter the
        one whose answers cannot be read.
        """
        texts = episode.transcript()
        numbers = episode.numbers() if config.environment else {}
        if not config.environment:
            texts = {"prompt": sampler.limits.tokenizer.decode(p.tokens), "completion": episode.turns[0].text}
        if episode.end != "error":
            numbers |= {"truncated": episode.truncated, "reward_errors": score.error is not None}
        scored = not score.left_out
        if scored:
            numbers |= {"reward": score.total}
        sample = {"split": split, "row": p.number, **texts, "answer": p.example.answer, "reward": numbers.get("reward")}
        sample |= {"correct": scored and score.total >= mark, "error": score.error, "truncated": episode.truncated}
        return sample, numbers

    def request(prompt: EncodedRow[list[int]]) -> GroupRequest:
        task = task_of(prompt.example, options.seed, True, prompt.number)
        seeds = [draw(options.seed, prompt.number, i) for i in range(size)]
        entries = requests_for(prompt.example, prompt.tokens, task, seeds, sampler.limits.tokenizer)
        return GroupRequest(prompt.number, entries, len(prompt.tokens), task)

    def score_group(count: int, task: Task, episodes: list[Episode]) -> Future[list[tuple[Episode, Score]]]:
        scores = score_episodes(scorer if config.rewards else None, task, episodes, batch=count)
        return then(scores, lambda scores: list(zip(episodes, scores, strict=True)))

    loader = DataLoader(rows, sampler.limits.prompt)
    limit = options.limit or len(rows)
    batch = max(1, _IN_FLIGHT // size) * job.world_size
    correct: list[int] = []
    unscored = Counter[str]()
    values: dict[str, list[float]] = defaultdict(list)
    while len(correct) < limit and (prompts := loader.take(min(batch, limit - len(correct)))) is not None:
        groups = [request(prompt) for prompt in prompts]
        scoring = Scoring(partial(score_group, len(prompts) * size))
        scored = sampler.submit(runner.work(sampler), groups, validation=True, scoring=scoring).result()
        runner.check([episode for group in scored for episode, _ in group])
        mine = [[record(p, *pair) for pair in group] for p, group in zip(prompts, scored, strict=True)]
        everyones = sorted((group for theirs in world.gather(mine) for group in theirs), key=lambda g: g[0][0]["row"])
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


def _training_seed(weights: Weights) -> int:
    """It chose the rows that the run held out."""
    return int(weights.checkpoint.state["seed"]) if weights.checkpoint else 0
