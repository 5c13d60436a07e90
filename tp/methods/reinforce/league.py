"""Who plays what, and what becomes of the results. The first rank alone holds this, and so each component."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from tp.data.order import draw
from tp.errors import InputError, JobError
from tp.methods.reinforce.components import named
from tp.methods.reinforce.config import ReinforceConfig
from tp.methods.reinforce.match import Match
from tp.methods.reinforce.opponent_pool import OpponentPool
from tp.methods.reinforce.opponents import Player, fixed_opponent
from tp.methods.reinforce.replay import Replay
from tp.methods.reinforce.result import Result
from tp.methods.reinforce.turn_store import Receipt
from tp.runs.job import Job
from tp.selfplay import Checkpoint, Game, Turn


class League:
    def __init__(self, job: Job[ReinforceConfig]) -> None:
        self._job, context = job, job.context
        self._config = job.config
        config = self._config
        self.opponent_pool = OpponentPool(_folder(job))
        self.replay = Replay(config.replay_buffer, context)
        self._env_sampler = config.env_sampler.build(context)
        self._model_sampler = config.model_sampler.build(context)
        own = vars(self._model_sampler)  # its constructor need not take these
        own.setdefault("opponent_temperature", config.model_sampler.opponent_temperature)
        own.setdefault("opponent_top_k", config.model_sampler.opponent_top_k)
        self._train = named(config.env_sampler.train)
        self._games = {name: Game(name, one.num_players, one.options) for name, one in self._train.items()}
        self.pending: list[Match] = []
        """Matches that are arranged, and whose results are not in."""
        self._unreported: list[Result] = []
        self._played = 0
        self._turns_per_game: float | None = None

    @property
    def lacking(self) -> int:
        """Turns, until the buffer holds a batch."""
        return self._config.batch_size - len(self.replay.buffer.turns)

    def arrange(self) -> list[Match]:
        """A tenth more games than should fill the batch. What is left over waits in the buffer, and grows stale."""
        if self.lacking > 0 and not self.pending:
            count = math.ceil(1.1 * self.lacking / max(self._turns_per_game or 4, 0.5))
            count = count if self._turns_per_game else min(count, self._config.collection_workers)
            self.pending = [self._match(number) for number in range(self._played, self._played + count)]
        return self.pending

    def record(self, results: Sequence[Result], stub: Callable[[Receipt], Turn]) -> None:
        for result in results:
            if result.error is not None:
                continue
            match, rewards = result.match, result.rewards
            ours = [rewards[seat] for seat in match.actors]
            theirs = [rewards[seat] for seat in match.opponents]
            self._env_sampler.update(self._games[match.game], fmean(ours), fmean(theirs) if theirs else None)
            for seat in match.opponents:
                self._model_sampler.update(match.players[seat].name, fmean(ours), rewards[seat])
            self.opponent_pool.rate(match.players, rewards)
            self.replay.add(result, [*map(stub, result.turns)], self._random("buffer", match.number))
        self._unreported += [replace(result, turns=[]) for result in results]
        self._played += len(results)
        self._turns_per_game = fmean(len(result.turns) for result in results)
        self.pending = []

    def take_results(self) -> list[Result]:
        """Those that have been recorded since the last call."""
        results, self._unreported = self._unreported, []
        return results

    def batch(self, step: int) -> list[Turn]:
        return self.replay.take(self._config.batch_size, self._random("batch", step), jitter=self._job.rehearsal)

    def trials(self) -> list[Match]:
        """An evaluation's games. The policy takes each seat in turn, and the tasks are the same each time."""
        config = self._config
        current = self.opponent_pool.current
        matches = []
        for name, game in named(config.env_sampler.eval).items():
            for i in range(config.evaluation_runs_per_env):
                players = [self._opponent(game.fixed_opponent) for _ in range(game.num_players - 1)]
                players.insert(i % game.num_players, self._actor())
                seeds = draw(config.seed, "trial", i) % 2**31, draw(config.seed, "trial", name, current.iteration, i)
                matches.append(Match(name, i, current.iteration, tuple(players), *seeds))
        return matches

    def promote(self, uid: str, iteration: int) -> None:
        """Makes the adapter that has just been written the current policy."""
        self.opponent_pool.add(uid, iteration)
        playing = {player.name for match in self.pending for player in match.players}
        self.opponent_pool.prune(
            playing | {one.uid for one in self._model_sampler.keep(self.opponent_pool.checkpoints)}
        )

    def _match(self, number: int) -> Match:
        random = self._random("match", number)
        games = [*self._games.values()]
        game = self._env_sampler.sample(games, random)
        if game not in games:
            raise JobError(f"the environment sampler gave {game!r:.80}; return one of the games that it is given")
        actors = self._config.actors(self._train[game.name])
        players = [self._actor()] * actors
        for _ in range(game.num_players - actors):
            players.append(self._opponent(self._model_sampler.sample_opponent(self.opponent_pool.checkpoints, random)))
        random.shuffle(players)
        seeds = random.getrandbits(31), random.getrandbits(63)
        return Match(game.name, number, self.opponent_pool.current.iteration, tuple(players), *seeds)

    def _actor(self) -> Player:
        return self._own(Player(self.opponent_pool.current.uid, "actor"))

    def _opponent(self, chosen: object) -> Player:
        if isinstance(chosen, Checkpoint) and chosen.uid in self.opponent_pool.stored:
            player = self._own(Player(chosen.uid, "checkpoint"))
        elif isinstance(chosen, str) and (chosen == "base" or chosen not in self.opponent_pool.rated):
            player = fixed_opponent(chosen, self._job.context)
            if self._job.rehearsal and player.kind != "random":  # no adapter fits its model, and endpoints cost money
                player = Player(chosen, "base")
        else:
            fix = "return one of the checkpoints that it is given, or the name of a fixed opponent"
            raise JobError(f"the model sampler gave {chosen!r:.120}; {fix}")
        sampler = self._model_sampler
        return replace(player, temperature=sampler.opponent_temperature, top_k=sampler.opponent_top_k)

    def _own(self, player: Player) -> Player:
        """By its folder even for the current policy, so that a game keeps the adapter that it began with."""
        if player.kind not in ("actor", "checkpoint"):
            return player
        return replace(player, folder=str(self.opponent_pool.adapter(self.opponent_pool.rated[player.name].iteration)))

    def _random(self, *labels: object) -> Random:
        return Random(draw(self._config.seed, *labels))

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        """A component whose class has changed starts afresh."""
        parts = {"env_sampler": self._env_sampler, "model_sampler": self._model_sampler} | self.replay.parts
        return ((f"{key} {type(part).__name__}", part) for key, part in parts.items())

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """All but the buffer's turns."""
        return {
            "played": self._played,
            "turns_per_game": self._turns_per_game,
            "pending": [*map(asdict, self.pending)],
            "unreported": [*map(asdict, self._unreported)],
            "ladder": self.opponent_pool.save(checkpoint),
            "states": {key: _storable(key, part.state) for key, part in self._stateful()},
        }

    def restore(self, saved: Mapping[str, Any], turns: Sequence[Turn], checkpoint: Path) -> None:
        self._played = saved["played"]
        self._turns_per_game = saved["turns_per_game"]
        self.opponent_pool.restore(saved["ladder"], checkpoint)
        for key, part in self._stateful():
            part.state = saved["states"].get(key, part.state)
        self.replay.buffer.turns[:] = turns
        self.pending = [self._saved_match(match) for match in saved["pending"] if match["game"] in self._games]
        self._unreported = [
            Result(**result | {"match": self._saved_match(result["match"])}) for result in saved.get("unreported", [])
        ]

    def _saved_match(self, saved: dict[str, Any]) -> Match:
        players: Any = tuple(self._own(Player(**player)) for player in saved["players"])
        return Match(**saved | {"players": players})


def _folder(job: Job[ReinforceConfig]) -> Path:
    """Outside the run's own folder, each run gets one of its own."""
    home = job.dir.resolve()
    folder = (home / os.path.expanduser(job.config.logging_dir) / job.config.run).resolve()
    folder = folder if folder.is_relative_to(home) else folder / home.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"logging_dir: cannot make {folder}: {error.strerror}; choose another") from None
    return folder


def _storable(key: str, state: Any) -> Any:
    try:
        if json.loads(json.dumps(state)) == state:
            return state
    except (TypeError, ValueError):
        pass
    raise JobError(f"the state of the {key} would not survive JSON; use text keys, lists, numbers and text alone")
