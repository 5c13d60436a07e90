"""The job of `tp eval`: samples with vLLM, scores with the rewards, and keeps every sample."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tp.data.example import Example
from tp.data.order import draw
from tp.data.splits import Rows, open_data
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.turns import Turns
from tp.errors import InputError, Interrupted
from tp.extend.reward import Completion
from tp.methods.feed import Feed
from tp.results.placing import alone
from tp.results.settings import EvalConfig, on_own_data, settings
from tp.results.statistics import summary
from tp.results.tasks import Evaluation
from tp.results.weights import FrozenPolicy, Weights
from tp.rewards.scorer import Scorer
from tp.rollout.engine import Engine, EngineSetup
from tp.rollout.sampler import Request, Sampler
from tp.runs.job import Job
from tp.runs.metrics import write_evaluation

_IN_FLIGHT = 2048
"""Samples that a rank holds at one time."""


def run(job: Job) -> None:
    task, device = Evaluation.of(job.dir), world.start(job.device)
    config, context = settings(task, job.world_size, on_node=True)
    policy, options, weights = config.policy, config.eval, Weights.of(task.subject)
    tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, context)
    splits = open_data(config.data, context, seed=_training_seed(task))
    if (rows := splits.train if on_own_data(task) else splits.validation) is None:
        raise InputError("the run has too few rows to hold any out; give some with --data FILE")
    temperature = float(options.samples > 1) if options.temperature is None else options.temperature
    generation = policy.generation.model_copy(update={"temperature": 1.0, "val_temperature": temperature})
    shape, length = weights.shape, policy.max_total_sequence_length
    generation = alone(generation, shape, device)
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
    step, metrics = weights.checkpoint.step if weights.checkpoint else 0, {}
    job.rewind(-1)
    with Scorer(config.rewards, config.scoring, context) as scorer:
        sampler = Sampler(Engine(setup, Turns()), trained, tokenizer, generation, length, Clock(job.beat))
        samplers = {"eval": sampler}
        if task.base:
            samplers["eval/base"] = replace(sampler, policy=FrozenPolicy(weights.base(), shape, updates=0))
        for split, sampler in samplers.items():
            found = _score(job, config, rows, sampler, scorer, step, split)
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
    job: Job, config: EvalConfig, rows: Rows, sampler: Sampler, scorer: Scorer, step: int, split: str
) -> dict[str, float]:
    options, size = config.eval, config.eval.samples
    full_marks = sum(max(0, reward.weight) for reward in config.rewards)
    mark = (full_marks if options.pass_mark is None else options.pass_mark) - 1e-9

    def encode(example: Example) -> list[int] | None:
        return ids if len(ids := sampler.tokenizer.prompt(example)) < sampler.length else None

    feed, limit, batch = Feed(rows, encode), options.limit or len(rows), max(1, _IN_FLIGHT // size) * job.world_size
    correct: list[int] = []
    means: list[tuple[float, ...]] = []
    while len(correct) < limit and (prompts := feed.take(min(batch, limit - len(correct)))) is not None:
        requests = [Request(p.tokens, draw(options.seed, p.number, i)) for p in prompts for i in range(size)]
        responses = iter(sampler.generate(requests, validation=True))
        groups = [
            [
                Completion(one.text, p.example.prompt, p.example.answer, p.example.extra, len(one.ids), one.truncated)
                for one in islice(responses, size)
            ]
            for p in prompts
        ]
        mine: list[list[dict[str, Any]]] = [
            [
                {"split": split, "row": p.number, "prompt": sampler.tokenizer.decode(p.tokens), "completion": one.text}
                | {"answer": one.answer, "reward": score.total, "correct": score.total >= mark, "error": score.error}
                | {"truncated": one.truncated}
                for one, score in zip(group, scores, strict=True)
            ]
            for p, group, scores in zip(prompts, groups, scorer.score(groups), strict=True)
        ]
        everyones = sorted((group for theirs in world.gather(mine) for group in theirs), key=lambda g: g[0]["row"])
        job.log_samples(step, (sample for group in everyones for sample in group))
        for samples in everyones:
            correct.append(sum(sample["correct"] for sample in samples))
            means += [(sample["reward"], sample["truncated"], sample["error"] is not None) for sample in samples]
        if any(world.gather(job.stop_requested())):
            raise Interrupted
    averages = dict(zip(("reward", "truncated", "reward_errors"), map(fmean, zip(*means, strict=True)), strict=True))
    return summary(correct, size) | averages | {"prompts": len(correct), "dropped_rows": feed.dropped}


def _training_seed(task: Evaluation) -> int:
    """It chose the rows that the run held out."""
    checkpoint = Weights.of(task.subject).checkpoint
    return int(checkpoint.state["seed"]) if checkpoint else 0
