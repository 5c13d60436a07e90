"""Which environment is played, and an episode's limits."""

from collections.abc import Iterable, Sequence
from typing import Any

from tp.config.schema import Context, Finding, Section, setting
from tp.envs.from_source import FOLDER, read_environment
from tp.errors import InputError
from tp.extend.environment import Environment
from tp.extend.naming import names_code, suggest_component
from tp.extend.options import ComponentConfig
from tp.extend.registry import components, load, missing
from tp.rewards.config import RewardConfig


def find_environment(name: str, context: Context) -> tuple[Environment, type[Section]]:
    """An environment and the schema of its options."""
    known: dict[str, Environment] = components("environments")
    if name not in known and names_code(name):
        return read_environment(name, context)
    if name not in known:
        raise missing("environments", name, f"unknown environment {name}; {_suggest(name, [*known], context)}")
    environment = known[name]
    return environment, load("environments", name, environment.options) if environment.options else Section


def _suggest(name: str, known: list[str], context: Context) -> str:
    if "-v0" in name and not any("-v0" in other for other in known):
        return "for TextArena's games, install the plugin tp-textarena"
    if name.startswith("reasoning-gym/") and not any(other.startswith("reasoning-gym/") for other in known):
        return "install the plugin tp-reasoning-gym"
    hint = suggest_component(name, known, FOLDER, context)
    return hint if len(hint) < 300 else f"`tp plugin ls` shows the {len(known)} that are installed"


class EnvironmentConfig(ComponentConfig):
    kind = "environments"
    name: str = setting(..., "A registered environment, common/environments/FILE.py:CLASS, or package.module:CLASS.")
    options: dict[str, Any] = setting({}, "The environment's own settings.")
    max_turns: int = setting(64, "Most replies in an episode.", ge=1)
    max_tokens: int | None = setting(None, "Most tokens sampled in an episode; null sets no limit of its own.", ge=1)
    unfinished_reward: float = setting(0.0, "The final reward of an episode that runs out of turns or tokens.")
    pass_mark: float | None = setting(None, "The environment's reward that counts as correct; see docs/tasks.md.")
    timeout_seconds: float = setting(3600, "Time for an episode, sampling included.", gt=0, le=1e6)
    step_timeout_seconds: float = setting(60, "Time for one call of the environment.", gt=0, le=1e5)
    concurrency: int = setting(256, "Episodes in flight in each vLLM engine, each with a process.", ge=1, le=4096)
    reproducible: bool = setting(False, "Sample only while no environment is busy, so that a run repeats exactly.")

    def find(self, context: Context) -> tuple[Environment, type[Section]]:
        return find_environment(self.name, context)

    def load(self, context: Context) -> tuple[Environment, dict[str, Any]]:
        environment, options = super().load(context)
        return environment, {**environment.arguments, **options}

    @property
    def is_agent(self) -> bool:
        return self.name == "agent"

    def miniature(self) -> dict[str, Any]:
        return {"max_turns": min(3, self.max_turns)}


def check_single_player(
    config: EnvironmentConfig | None, rewards: Sequence[RewardConfig], context: Context, *, has_data: bool
) -> Iterable[Finding]:
    """For a section whose tasks and scores come from its keys ``environment``, ``rewards`` and ``data``."""
    if config is None:
        if not has_data:
            yield Finding("data.train.data_path", "is required without an environment; set it, or pass --train-data")
        if not rewards:
            yield Finding("rewards", "the list is empty; add a reward, or an environment")
        return
    if not has_data and (names := sorted({reward.name for reward in rewards} & {"math", "exact_match"})):
        yield Finding("rewards", f"{names[0]} needs a data set's answers; for the environment's reward alone, write []")
    try:
        environment, _ = find_environment(config.name, context)
    except InputError:
        return  # its own check says why
    if 1 not in environment.players:
        count = min(environment.players, default=0)
        yield Finding("environment.name", f"{config.name} needs {count} players; choose a single-player environment")
    if environment.needs_data and not has_data:
        yield Finding("environment.name", f"{config.name} takes its tasks from a data set; give one")
