"""The run's checkpoints as opponents: their adapters on disk, and the ratings of all who have played."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from openskill.models import PlackettLuce

from tp.methods.reinforce.opponents import ADAPTER, Player
from tp.runs import files
from tp.runs.init_from import link
from tp.selfplay import Checkpoint

_SKILL = PlackettLuce()
_OPPONENTS = "opponents"


@dataclass
class OpponentPool:
    folder: Path
    rated: dict[str, Checkpoint] = field(default_factory=dict)
    """Every checkpoint so far by its uid, the oldest first."""
    fixed: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Mu and sigma of each fixed opponent."""
    stored: list[str] = field(default_factory=list)
    """The uids whose adapters are on disk."""

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.rated[uid] for uid in self.stored]

    @property
    def current(self) -> Checkpoint:
        return self.rated[self.stored[-1]]

    def adapter(self, iteration: int) -> Path:
        return self.folder / f"iteration-{iteration}"

    def add(self, uid: str, iteration: int) -> None:
        """A checkpoint starts with the rating of the one before it, and twice the doubt."""
        mu, sigma = (self.current.mu, 2 * self.current.sigma) if self.stored else (_SKILL.mu, _SKILL.sigma)
        self.rated[uid] = Checkpoint(uid, iteration, mu, min(sigma, _SKILL.sigma))
        self.stored.append(uid)

    def prune(self, keep: Collection[str]) -> None:
        self.stored = [uid for uid in self.stored if uid in keep or uid == self.stored[-1]]
        for folder in set(self.folder.glob("iteration-*")) - {self.adapter(one.iteration) for one in self.checkpoints}:
            shutil.rmtree(folder, ignore_errors=True)

    def rate(self, players: Sequence[Player], rewards: Sequence[float]) -> None:
        """One who has several seats counts once, with their mean reward."""
        seats: dict[tuple[str, bool], list[float]] = {}
        for player, reward in zip(players, rewards, strict=True):
            seats.setdefault((player.name, player.kind in ("actor", "checkpoint")), []).append(reward)
        if len(seats) < 2:
            return
        teams = [[_SKILL.rating(*self._rating(name, own))] for name, own in seats]
        scores = [sum(some) / len(some) for some in seats.values()]
        ranks = [float(sum(other > score for other in scores)) for score in scores]
        for (name, own), [new] in zip(seats, _SKILL.rate(teams, ranks=ranks), strict=True):
            if own:
                self.rated[name] = replace(self.rated[name], mu=new.mu, sigma=new.sigma)
            else:
                self.fixed[name] = new.mu, new.sigma

    def _rating(self, name: str, own: bool) -> tuple[float, float]:
        if own:
            return self.rated[name].mu, self.rated[name].sigma
        return self.fixed.get(name, (_SKILL.mu, _SKILL.sigma))

    def report(self) -> dict[str, float]:
        """Writes ``ratings.json``, and returns the metrics."""
        fixed = [{"name": name, "mu": mu, "sigma": sigma} for name, (mu, sigma) in self.fixed.items()]
        table = {"format": 1, "checkpoints": [*map(asdict, self.rated.values())], "opponents": fixed}
        files.replace(self.folder / "ratings.json", json.dumps(table, indent=1))
        theirs = {f"rating/{name}": mu for name, (mu, _) in self.fixed.items()}
        return {"rating": self.current.mu, "rating_sigma": self.current.sigma} | theirs

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """The checkpoint gets hard links, so it stays whole when the run prunes these adapters."""
        for own, theirs in self._copies(checkpoint):
            if not theirs.exists():  # as it does in a checkpoint that only gets the games in flight
                shutil.copytree(own, theirs, copy_function=link)
        return {"rated": [*map(asdict, self.rated.values())], "fixed": self.fixed, "stored": self.stored}

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None:
        self.rated = {one["uid"]: Checkpoint(**one) for one in saved["rated"]}
        self.fixed = saved["fixed"]
        self.stored = saved["stored"]
        for own, theirs in self._copies(checkpoint):
            shutil.rmtree(own, ignore_errors=True)
            shutil.copytree(theirs, own, copy_function=link)

    def _copies(self, checkpoint: Path) -> Iterator[tuple[Path, Path]]:
        for one in self.checkpoints:
            own = self.adapter(one.iteration)
            yield own, checkpoint / ADAPTER if one == self.current else checkpoint / _OPPONENTS / own.name
