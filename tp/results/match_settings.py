"""The games that `tp eval` plays for a self-play run."""

from typing import Any

from tp.config.schema import Context
from tp.errors import InputError
from tp.methods.reinforce.components import EvalGameConfig, GameConfig
from tp.methods.reinforce.config import ReinforceConfig
from tp.results.tasks import Matches


def match_settings(task: Matches) -> tuple[ReinforceConfig, Context]:
    config, context = task.subject.training()
    return with_games(config, context, task), context


def with_games(config: ReinforceConfig, context: Context, task: Matches) -> ReinforceConfig:
    """The run's evaluation games or, where it has none, those that it trained on. Each opponent plays each."""
    games = []
    for game in config.env_sampler.eval or config.env_sampler.train:
        rules: dict[str, Any] = {key: getattr(game, key) for key in GameConfig.model_fields}
        own = game.fixed_opponent if isinstance(game, EvalGameConfig) else "random"
        for opponent in task.opponents if task.opponents and game.num_players > 1 else [own]:
            if (one := EvalGameConfig(**rules, fixed_opponent=opponent)) not in games:
                games.append(one)
    changes = {
        "env_sampler": config.env_sampler.model_copy(update={"eval": games}),
        "evaluation_runs_per_env": task.games or config.evaluation_runs_per_env,
        "evaluation_every_iterations": 1,
    }
    changed = config.model_copy(update=changes)
    for finding in changed._check_opponents(context):
        if finding.key.startswith("env_sampler."):
            raise InputError(f"an opponent cannot play: {finding.message}")
    return changed
