"""Self-play: play games until the buffer holds a batch of turns, and move towards the turns that did well."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from statistics import fmean

from tp.device import world
from tp.envs.pool import EnvironmentPools
from tp.errors import InputError
from tp.loop.training import Training
from tp.methods.reinforce.collector import Collector
from tp.methods.reinforce.config import ReinforceConfig
from tp.methods.reinforce.league import League
from tp.methods.reinforce.learner import LearnerConfig
from tp.methods.reinforce.loss import grouped, reinforce_loss
from tp.runs.job import Job
from tp.selfplay import Turn
from tp.trainer.batch import Loss

_OLDEST_CHECKED = 2
"""On a pool no turn is fresh, so there turns up to this many iterations old are checked against the trainer."""


def run(job: Job[ReinforceConfig]) -> None:
    config = job.config
    with closing(EnvironmentPools(job.context)) as pools:
        league = League(job) if job.rank == 0 else None  # a component that cannot be built fails before the engines
        training = Training(job)
        collector = Collector(job, pools, league, training)
        collector.begin()

        def step() -> dict[str, float]:
            metrics = collector.fill()
            turns = collector.batch()
            if training.sampler.overlaps and training.step < config.training_iterations:
                collector.play_ahead()
            metrics |= learn(config.learner, training, turns)
            collector.promote(f"iteration-{training.step}", training.step)
            return metrics

        evaluate = collector.evaluate if config.val_period else None
        training.run_without_rows(
            config.batch_size, step, evaluate, collector.save, collector.restore, start=config.checkpoint.iteration
        )


def learn(config: LearnerConfig, training: Training, turns: Sequence[Turn]) -> dict[str, float]:
    """One update for each epoch."""
    iteration = training.step - 1  # that of the trainer's weights
    groups = grouped(turns, config.max_train_len, iteration)
    limit = config.max_train_len
    if turns and not any(sample.targets for group in groups for sample in group):
        raise InputError(f"learner.max_train_len ({limit}) leaves nothing of any reply in a batch; raise it")
    loss = Loss(partial(reinforce_loss, config.max_generation_len), "sample")
    oldest = _OLDEST_CHECKED if training.sampler.overlaps else 0
    results = [training.agreement.update(training.step, groups, loss, oldest=oldest)]
    results += [training.trainer.step(groups, loss) for _ in range(config.epochs - 1)]
    means = {name: fmean(result[name] for result in results) for name in ("loss", "grad_norm")}
    facts: dict[str, list[float]] = {
        "staleness": [iteration - turn.iteration for turn in turns],
        "cut_turns": [len(turn.ids) > limit for turn in turns if limit],
    }
    return results[0] | means | world.means(facts) | {"batch_turns": sum(world.gather(len(turns)))}
