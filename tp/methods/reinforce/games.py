"""A round of games in the engines. Each rank gets the episodes of its share of the matches."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing

from tp.device import world
from tp.envs.pool import EnvironmentPools
from tp.inference.inbox import Scoring
from tp.inference.letters import StreamPlan
from tp.inference.request import Progress
from tp.inference.sampler import GroupRequest, Sampler
from tp.methods.reinforce.components import ActionSamplerConfig, named
from tp.methods.reinforce.config import ReinforceConfig
from tp.methods.reinforce.match import Match, Referee
from tp.rollout.episode import Episode
from tp.rollout.player import Rollout
from tp.runs.job import Job

SavedGames = Mapping[int, dict[int, Progress]]
"""What has been sampled for games, by each one's place in its round."""


class Games:
    """Every rank makes the same calls. A pool begins to play at once."""

    def __init__(self, sampler: Sampler, plan: StreamPlan, matches: Sequence[Match], saved: SavedGames) -> None:
        self.matches = matches
        self.validation = plan.validation
        self.own = range(world.rank(), len(matches), world.size())
        self._stream = sampler.stream(plan, Scoring())
        for place in self.own:
            self._stream.offer(GroupRequest(place, [matches[place]], label=place), saved.get(place))
        self._stream.ask()

    def episodes(self) -> list[Episode]:
        """Waits for this rank's."""
        with closing(self._stream) as stream:
            stream.wait()
            return [stream.take(place).scored[0] for place in self.own]

    def interrupt(self) -> None:
        self._stream.interrupt()

    def progress(self) -> SavedGames:
        """Of this rank's games. Those that are still being played have only what they began with."""
        return {group.label: group.progress for group in self._stream.progress() if group.progress}


def owner(place: int) -> int:
    return place % world.size()


def plan_games(job: Job[ReinforceConfig], sampler: Sampler, pools: EnvironmentPools, *, validation: bool) -> StreamPlan:
    config = job.config
    games = named(config.env_sampler.eval if validation else config.env_sampler.train)
    rules = {name: (game, config.environment_of(game)) for name, game in games.items()}
    voter = config.action_sampler if validation else ActionSamplerConfig()
    engines = (job.samplers or world.size()) // sampler.limits.config.vllm_cfg.tensor_parallel_size
    workers = math.ceil((config.evaluation_workers if validation else config.collection_workers) / engines)
    reproducible = all(environment.reproducible for _, environment in rules.values())
    referee = Referee(rules, voter, config.opponent_endpoint, job.context)
    # Every player's adapter is a file, so the engines need none from the trainer.
    return StreamPlan(work=Rollout(referee, pools, workers, reproducible, uses_policy=False), validation=validation)
