"""The league as all ranks see it: the first decides, and every rank plays and keeps its share of the games."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tp.device import world
from tp.envs.pool import EnvironmentPools
from tp.errors import JobError
from tp.loop import saved_rollouts
from tp.loop.failures import log_failures
from tp.loop.saved_rollouts import SavedGroup
from tp.loop.training import Training
from tp.methods.reinforce import report, storage
from tp.methods.reinforce.config import ReinforceConfig
from tp.methods.reinforce.games import Games, SavedGames, owner, plan_games
from tp.methods.reinforce.league import League
from tp.methods.reinforce.match import Match
from tp.methods.reinforce.opponents import WEIGHTS, adapter_folder
from tp.methods.reinforce.result import Result
from tp.methods.reinforce.start import adopt
from tp.methods.reinforce.turn_store import TurnStore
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
        self._in_flight: Games | None = None
        self._saved: SavedGames = {}
        """Of this rank's share of the league's pending matches, while those are not in flight."""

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
        if not self._in_flight and (matches := self._ask(League.arrange)):
            self._in_flight = self._start(matches, validation=False)
            self._saved = {}

    def fill(self) -> dict[str, float]:
        """Plays until the buffer holds a batch, and returns the games' metrics."""
        idle = 0
        lacking = self._ask(lambda league: league.lacking)
        self.play_ahead()
        while self._in_flight:
            results = self._results(self._in_flight)
            self._in_flight = None
            before = lacking
            self._ask(partial(League.record, results=results, stub=self._turn_store.stub))
            lacking = self._ask(lambda league: league.lacking)
            made_progress = before == 0 or lacking < before
            idle = 0 if made_progress else idle + 1
            if idle == _PATIENCE:
                raise JobError("the buffer does not fill; check that the learner gets turns, and the buffer keeps them")
            self.play_ahead()
        return self._report(self._league.take_results() if self._league else [], "train")

    def batch(self) -> list[Turn]:
        """This rank's share of it."""
        with self._turn_store.lending():
            turns = self._league.batch(self._training.step) if self._league else []
        return self._turn_store.distribute(turns)

    def evaluate(self) -> dict[str, float]:
        results = self._results(self._start(self._ask(League.trials), validation=True))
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

    def _start(self, matches: Sequence[Match], *, validation: bool) -> Games:
        sampler = self._training.sampler
        plan = plan_games(self._job, sampler, self._pools, validation=validation)
        return Games(sampler, plan, matches, {} if validation else self._saved)

    def _results(self, games: Games) -> list[Result]:
        """Waits for them. Only the first rank gets any."""
        episodes = games.episodes()
        if not games.validation:
            self._watch.check(episodes)
        shown = [*report.shown(games.matches, self._config.games_to_log)]
        turn_store = None if games.validation else self._turn_store
        ours = {
            place: Result.of(games.matches[place], episode, turn_store, shown=shown[place])
            for place, episode in zip(games.own, episodes, strict=True)
        }
        everyones = {place: result for theirs in world.to_first(ours) for place, result in theirs.items()}
        return [everyones[place] for place in sorted(everyones)]

    def _report(self, results: Sequence[Result], split: str) -> dict[str, float]:
        self._job.log_samples(self._training.step, report.samples(results, split, self._config.games_to_log))
        log_failures(self._training.step, split, {"games failed, and do not count": [one.error for one in results]})
        return self._ask(lambda league: report.metrics(results) | league.opponent_pool.report())

    def save(self, checkpoint: Path) -> Mapping[str, Any]:
        if self._in_flight and world.anyone(self._job.stop_requested()):
            self._in_flight.interrupt()
            self._saved = self._in_flight.progress()
            self._in_flight = None
        progress = self._in_flight.progress() if self._in_flight else self._saved
        games_folder = saved_rollouts.new_folder(checkpoint)
        league_folder = games_folder if storage.is_written(checkpoint) else "."
        league = self._league
        turns = self._turn_store.distribute(league.replay.buffer.turns if league else [])
        storage.write(checkpoint / league_folder, league.save(checkpoint) if league else None, turns)
        games = [SavedGroup(place, 0, sampled) for place, sampled in progress.items()]
        return {"league": league_folder, "rollouts": saved_rollouts.write_shares(checkpoint, games_folder, games)}

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None:
        state, turns = storage.read(checkpoint / saved.get("league", "."))
        receipts = world.exchange({0: [*map(self._turn_store.deposit, turns)]})
        stubs = [self._turn_store.stub(receipt) for rank in sorted(receipts) for receipt in receipts[rank]]
        self._ask(lambda league: league.restore(state, stubs, checkpoint))
        parcels: dict[int, list[SavedGroup]] = {}
        for game in saved_rollouts.read_share(checkpoint, saved.get("rollouts", [])):
            parcels.setdefault(owner(game.number), []).append(game)
        self._saved = {game.number: game.progress for parcel in world.exchange(parcels).values() for game in parcel}
