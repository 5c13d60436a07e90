"""The sections of self-play's config that name a component, and the games that they choose among."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator, model_validator

from tp.config.schema import Context, Finding, Section, setting
from tp.envs.config import EnvironmentConfig
from tp.errors import InputError
from tp.extend.class_config import ClassConfig
from tp.extend.registry import components
from tp.extend.selfplay import Kind


@dataclass(frozen=True, eq=False)
class _Registered(Mapping[str, str]):
    """Asks the registry each time, since a job pins its plugins after this module is imported."""

    kind: Kind

    def _paths(self) -> dict[str, str]:
        return {name: one.factory for name, one in components("selfplay").items() if one.kind == self.kind}

    def __getitem__(self, name: str) -> str:
        return self._paths()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths())

    def __len__(self) -> int:
        return len(self._paths())


class TemplateConfig(ClassConfig):
    kind = "prompt template"
    base = "tp.selfplay:BasePromptTemplate"
    named = _Registered("prompt_template")
    type: str = setting("qwen3-zs", "qwen3-zs, boxed, plain, or a class. The type alone will do for the mapping.")

    @model_validator(mode="before")
    @classmethod
    def _from_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class GameConfig(Section):
    id: str = setting(..., "A registered environment, or a class of the lab: common/environments/FILE.py:CLASS.")
    options: dict[str, Any] = setting({}, "The environment's own settings.")
    num_players: int = setting(2, "Seats in the game.", ge=1)
    prompt_template: TemplateConfig = TemplateConfig()
    invalid_move_loses: bool = setting(True, "An invalid move ends the game, with -1 for its player and 1 for others.")

    def check(self, context: Context) -> Iterable[Finding]:
        environment = EnvironmentConfig(name=self.id, options=self.options)
        for finding in environment.check(context):
            yield Finding("id" if finding.key == "name" else finding.key, finding.message, finding.warning)
        try:
            found, _ = environment.find(context)
        except InputError:
            return
        if self.num_players not in found.players:
            counts = ", ".join(map(str, found.players))
            yield Finding("num_players", f"{self.id} cannot be played by {self.num_players}; choose from {counts}")
        if found.needs_data:
            yield Finding("id", f"{self.id} takes its tasks from a data set; train on it with GRPO")

    def fetch(self, context: Context) -> None:
        EnvironmentConfig(name=self.id, options=self.options).fetch(context)


class TrainGameConfig(GameConfig):
    num_actors: int | None = setting(
        None, "Seats that the learner takes and trains on; null is all with the model sampler mirror, or else 1.", ge=1
    )

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        if (self.num_actors or 1) > self.num_players:
            yield Finding("num_actors", f"is more than the game's {self.num_players} seats; lower it")


class EvalGameConfig(GameConfig):
    fixed_opponent: str = setting(
        "random", "random, base, the folder of a checkpoint or adapter, or a model at opponent_endpoint.", min_length=1
    )


def named(games: Sequence[GameConfig]) -> dict[str, Any]:
    """By their names in metrics."""
    seen = Counter[str]()
    found = {}
    for game in games:
        seen[name := game.id.rpartition(":")[2].rpartition("/")[2]] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = game
    return found


class EnvSamplerConfig(ClassConfig):
    kind = "environment sampler"
    base = "tp.selfplay:BaseEnvSampler"
    named = _Registered("env_sampler")
    type: str = setting("random", "Chooses among the games to train on: random, or a class.")
    train: list[TrainGameConfig] = setting(..., "The games to train on.", min_length=1, often=True)
    eval: list[EvalGameConfig] = setting([], "The games to evaluate on, each against a fixed opponent.", often=True)


class ModelSamplerConfig(ClassConfig):
    kind = "model sampler"
    base = "tp.selfplay:BaseModelSampler"
    named = _Registered("model_sampler")
    type: str = setting("mirror", "Chooses opponents: mirror, fixed, asynchronous, win_rate, or a class.", often=True)
    opponent_temperature: float | None = setting(
        None, "The temperature of local opponents; null is the policy's.", ge=0
    )
    opponent_top_k: int | None = setting(None, "The top-k of local opponents; null is the policy's.", ge=1)

    def listed(self) -> list[str]:
        """The opponents of the sampler ``fixed``."""
        given = (self.model_extra or {}).get("opponents") if self.type == "fixed" else None
        return [name for name in given if isinstance(name, str)] if isinstance(given, list) else []


class ActionSamplerConfig(ClassConfig):
    kind = "action sampler"
    base = "tp.selfplay:BaseActionSampler"
    named = _Registered("action_sampler")
    type: str = setting("default", "Chooses the policy's action in evaluation: default, majority_voting, or a class.")


class _Transformation(ClassConfig):
    type: str = setting(..., "A name or a class; by default the key that this mapping stands under.")


class FinalConfig(_Transformation):
    kind = "final transformation"
    base = "tp.selfplay:BaseFinalTransformation"
    named = _Registered("final")


class StepConfig(_Transformation):
    kind = "step transformation"
    base = "tp.selfplay:BaseStepTransformation"
    named = _Registered("step")


class SamplingConfig(_Transformation):
    kind = "sampling transformation"
    base = "tp.selfplay:BaseSamplingTransformation"
    named = _Registered("sampling")


class TransformationsConfig(Section):
    final: dict[str, FinalConfig] = setting({}, "Applied to each of the learner's seats at the end of a game.")
    step: dict[str, StepConfig] = setting({}, "Applied to each turn.")
    sampling: dict[str, SamplingConfig] = setting({}, "Applied to each batch.")

    @field_validator("final", "step", "sampling", mode="before")
    @classmethod
    def _typed_by_key(cls, stage: Any) -> Any:
        if not isinstance(stage, dict | None):
            return stage
        entries = (stage or {}).items()
        return {key: {"type": key, **(one or {})} if isinstance(one, dict | None) else one for key, one in entries}


class BufferConfig(ClassConfig):
    kind = "buffer"
    base = "tp.selfplay:BaseBuffer"
    named = _Registered("replay_buffer")
    type: str = setting("step_buffer", "step_buffer, episode_buffer, or a class.")
    max_buffer_size: int = setting(768, "Most turns that wait to be trained on.", ge=1)
    reward_transformations: TransformationsConfig = TransformationsConfig()

    def miniature(self) -> dict[str, Any]:
        return {"max_buffer_size": 16}
