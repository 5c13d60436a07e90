"""The league as all ranks see it: the first decides, and every rank plays and keeps its share of the games."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tp.device import world
from tp.envs.pool import EnvironmentPools
from tp.errors import JobError
from tp.inference.sampler import GroupRequest
from tp.loop.failures import log_failures
from tp.loop.training import Training
from tp.methods.reinforce import report, storage
from tp.methods.reinforce.components import ActionSamplerConfig, named
from tp.methods.reinforce.config import ReinforceConfig
from tp.methods.reinforce.league import League
from tp.methods.reinforce.match import Match, Referee
from tp.methods.reinforce.opponents import WEIGHTS, adapter_folder
from tp.methods.reinforce.result import Result
from tp.methods.reinforce.start import adopt
from tp.methods.reinforce.turn_store import TurnStore
from tp.rollout.player import Rollout
from tp.rollout.runner import Watch
from tp.runs.checkpoints import Checkpoints
from tp.runs.job import Job
from tp.selfplay import Turn
from tp.trainer.stored import Safetensors, write_adapter

_T = TypeVar("_T")
_PATIENCE = 20
"""Rounds of games in a row that may add nothing to the buffer."""


class Collector:
    def __init__(
        self, job: Job[ReinforceConfig], pools: EnvironmentPools, league: League | None, training: Training
    ) -> None:
        self._job = job
        self._pools = pools
        self._league = league
        self._training = training
        self._config = job.config
        training.sampler.limits.keep(EnvironmentPools, lambda: pools)
        self._watch = Watch("self-play")
        self._turn_store = TurnStore()
        self._results: Callable[[], list[Result]] | None = None
        """Of the games in flight."""

    def begin(self) -> None:
        """Takes up ``checkpoint.policy``, unless the run has a checkpoint of its own by now."""
        job, start = self._job, self._config.checkpoint
        if self._ask(lambda _: Checkpoints(job.dir).latest() is not None):
            return
        if whole := start.whole(job.context):
            self._ask(lambda _: adopt(whole, job))
            return
        if start.policy.path:
            folder = adapter_folder(start.policy.path, job.context)
            self._training.trainer.load_adapter(Safetensors(folder, WEIGHTS))
        self.promote(start.policy.uid, start.iteration)

    def play_ahead(self) -> None:
        """Starts the games that the next batch lacks."""
        if not self._results and (matches := self._ask(League.arrange)):
            self._results = self._start(matches, validation=False)

    def fill(self) -> dict[str, float]:
        """Plays until the buffer holds a batch, and returns the games' metrics."""
        played: list[Result] = []
        idle = 0
        lacking = self._ask(lambda league: league.lacking)
        self.play_ahead()
        while self._results:
            results = self._results()
            self._results = None
            before = lacking
            played += results
            self._ask(partial(League.record, results=results, stub=self._turn_store.stub))
            lacking = self._ask(lambda league: league.lacking)
            made_progress = before == 0 or lacking < before
            idle = 0 if made_progress else idle + 1
            if idle == _PATIENCE:
                raise JobError("the buffer does not fill; check that the learner gets turns, and the buffer keeps them")
            self.play_ahead()
        return self._report(played, "train")

    def batch(self) -> list[Turn]:
        """This rank's share of it."""
        with self._turn_store.lending():
            turns = self._league.batch(self._training.step) if self._league else []
        return self._turn_store.distribute(turns)

    def evaluate(self) -> dict[str, float]:
        results = self._start(self._ask(League.trials), validation=True)()
        for result in results:
            if self._league and result.error is None:
                self._league.opponent_pool.rate(result.match.players, result.rewards)
        return self._report(results, "validation")

    def promote(self, uid: str, iteration: int) -> None:
        """Writes the trainer's adapter, which new games then take."""
        trainer = self._training.trainer
        tensors = dict(trainer.weights())  # every rank has to take part
        if self._league and trainer.adapter:
            folder = self._league.opponent_pool.adapter(iteration)
            shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt's
            folder.mkdir()
            write_adapter(folder, trainer.adapter, tensors, self._config.policy.model_name)
            self._league.promote(uid, iteration)

    def _ask(self, question: Callable[[League], _T]) -> _T:
        with self._turn_store.lending():
            answer: Any = question(self._league) if self._league else None
        return world.from_first(answer, world.size())

    def _start(self, matches: Sequence[Match], *, validation: bool) -> Callable[[], list[Result]]:
        """Returns what waits for the results. Only the first rank gets any."""
        config = self._config
        context = self._job.context
        sampler = self._training.sampler
        games = named(config.env_sampler.eval if validation else config.env_sampler.train)
        rules = {name: (game, config.environment_of(game)) for name, game in games.items()}
        voter = config.action_sampler if validation else ActionSamplerConfig()
        engines = (self._job.samplers or world.size()) // sampler.limits.config.vllm_cfg.tensor_parallel_size
        workers = math.ceil((config.evaluation_workers if validation else config.collection_workers) / engines)
        reproducible = all(environment.reproducible for _, environment in rules.values())
        referee = Referee(rules, voter, config.opponent_endpoint, context)
        own = slice(world.rank(), None, world.size())
        groups = [GroupRequest(number, [match]) for number, match in enumerate(matches)][own]
        # Every player's adapter is a file, so the engines need none from the trainer.
        rollout = Rollout(referee, self._pools, workers, reproducible, uses_policy=False)
        future = sampler.submit(rollout, groups, validation=validation)

        def results() -> list[Result]:
            episodes = [episode for [episode] in future.result()]
            if not validation:
                self._watch.check(episodes)
            games = zip(matches[own], episodes, [*report.shown(matches, config.games_to_log)][own], strict=True)
            turn_store = None if validation else self._turn_store
            ours = [Result.of(match, episode, turn_store, shown=shown) for match, episode, shown in games]
            theirs = world.exchange({0: ours})
            if not theirs:
                return []
            return [theirs[i % world.size()][i // world.size()] for i in range(len(matches))]

        return results

    def _report(self, results: Sequence[Result], split: str) -> dict[str, float]:
        self._job.log_samples(self._training.step, report.samples(results, split, self._config.games_to_log))
        log_failures(self._training.step, split, {"games failed, and do not count": [one.error for one in results]})
        return self._ask(lambda league: report.metrics(results) | league.opponent_pool.report())

    def save(self, checkpoint: Path) -> Mapping[str, Any]:
        league = self._league
        turns = self._turn_store.distribute(league.replay.buffer.turns if league else [])
        storage.write(checkpoint, league.save(checkpoint) if league else None, turns)
        return {}

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None:
        state, turns = storage.read(checkpoint)
        receipts = world.exchange({0: [*map(self._turn_store.deposit, turns)]})
        stubs = [self._turn_store.stub(receipt) for rank in sorted(receipts) for receipt in receipts[rank]]
        self._ask(lambda league: league.restore(state, stubs, checkpoint))
