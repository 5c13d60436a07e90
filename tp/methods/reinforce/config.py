"""Self-play's settings, under Unstable Baselines' key names."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

from tp.config.derived import omitting
from tp.config.incomplete import known_values, set_if_known
from tp.config.schema import Context, Finding, NotKnownYet, Section, setting
from tp.envs.config import EnvironmentConfig
from tp.errors import InputError
from tp.extend.logger import LoggerSection
from tp.loop.config import CheckpointingConfig, LoopConfig
from tp.loop.method import MethodConfig, Requirements
from tp.methods.reinforce.components import (
    ActionSamplerConfig,
    BufferConfig,
    EnvSamplerConfig,
    GameConfig,
    ModelSamplerConfig,
    TrainGameConfig,
)
from tp.methods.reinforce.learner import (
    PLANNED,
    EngineSettings,
    LearnerConfig,
    SamplerConfig,
    SelfPlayPolicyConfig,
    policy_of,
)
from tp.methods.reinforce.opponents import EndpointConfig, fixed_opponent, read_adapter
from tp.methods.reinforce.start import StartConfig
from tp.models.adapters import Adapter, adaptable
from tp.models.shapes import known_shape

_Limits = omitting(EnvironmentConfig, ["name", "options", "concurrency", "pass_mark"])


class ReinforceConfig(MethodConfig):
    model_name: str = setting(..., "A Hugging Face model id, or a folder with safetensors.", min_length=1, often=True)
    training_iterations: int = setting(2000, "The run ends after this many batches.", ge=1, often=True)
    run: str = setting("default", "Names the folder in logging_dir, and the W&B run.", pattern=r"^\w[^/\x00]*$")
    logging_dir: str = setting("outputs", "The folder for adapters and their ratings, relative to the run.")
    seed: int = setting(42, "The seed of every random draw.", ge=0, lt=2**32)
    collection_workers: int = setting(250, "Most games in flight in training, each with a process.", ge=1, le=4096)
    evaluation_workers: int = setting(128, "Most games in flight in evaluation.", ge=1, le=4096)
    evaluation_every_iterations: int = setting(
        20, "Iterations between evaluations, besides those at the start and the end; 0 is never.", ge=0
    )
    evaluation_runs_per_env: int = setting(256, "Games of each kind in one evaluation.", ge=1)
    games_to_log: int = setting(4, "Games of each kind to keep from each iteration and each evaluation.", ge=0)
    checkpoint: StartConfig = StartConfig()
    env_sampler: EnvSamplerConfig
    action_sampler: ActionSamplerConfig = ActionSamplerConfig()
    model_sampler: ModelSamplerConfig = ModelSamplerConfig()
    learner: LearnerConfig = LearnerConfig()
    replay_buffer: BufferConfig = BufferConfig()
    vllm_config: SamplerConfig = SamplerConfig()
    opponent_endpoint: EndpointConfig = EndpointConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    if TYPE_CHECKING:
        logger: LoggerSection
        environment: Section
        policy: SelfPlayPolicyConfig
    else:
        environment: _Limits = _Limits()
        policy: EngineSettings = EngineSettings()

    def model_post_init(self, _: Any) -> None:
        """Translates these keys, once, into the ``policy`` and ``logger`` that the rest of tp reads."""
        written = known_values(self)
        set_if_known(self, "policy", lambda: policy_of(self, written.get("policy")))
        with suppress(NotKnownYet):
            if "logger" in written:
                logger = self._with_wandb_names(written["logger"])
                set_if_known(self, "logger", lambda: logger)

    def _with_wandb_names(self, logger: Any) -> Any:
        if "wandb" not in type(logger).model_fields:  # another plugin contests that name
            return logger
        name = logger.wandb.name or (None if self.run == "default" else self.run)
        wandb = logger.wandb.model_copy(update={"name": name, "id": self.checkpoint.wandb_id or logger.wandb.id})
        return logger.model_copy(update={"wandb": wandb})

    if not TYPE_CHECKING:
        data: ClassVar[None] = None

    @property
    def batch_size(self) -> int:
        return self.learner.local_batch_size * (self.learner.num_gpus or 1)

    @property
    def val_period(self) -> int:
        return self.evaluation_every_iterations if self.env_sampler.eval else 0

    @property
    def loop(self) -> LoopConfig:
        rhythm = {"val_at_start": bool(self.val_period), "val_at_end": bool(self.val_period)}
        return LoopConfig(max_num_steps=self.training_iterations, val_period=self.val_period, seed=self.seed, **rhythm)

    def actors(self, game: TrainGameConfig) -> int:
        return game.num_actors or (game.num_players if self.model_sampler.type == "mirror" else 1)

    def environment_of(self, game: GameConfig) -> EnvironmentConfig:
        return EnvironmentConfig(name=game.id, options=game.options, **dict(self.environment))

    def trainer_devices(self) -> int | None:
        return self.learner.num_gpus

    def requirements(self) -> Requirements:
        return Requirements(loop=self.loop, samples=self.batch_size)

    def miniature(self) -> dict[str, Any]:
        sizes = {"training_iterations": 2, "evaluation_runs_per_env": 2, "games_to_log": 4, "logging_dir": "outputs"}
        return sizes | {"environment": self.environment.model_copy(update={"max_turns": 3})}

    def check(self, context: Context) -> Iterable[Finding]:
        checks = (self._check_repeats, self._check_sizes, self._check_samplers, self._check_opponents)
        for check in (*checks, self._check_start, self._check_wandb, self.policy.findings):
            with suppress(NotKnownYet):
                yield from check(context)

    def _check_repeats(self, context: Context) -> Iterable[Finding]:
        """A YAML anchor is a copy, which a change to the top-level key leaves behind."""
        name = self.model_name
        learner = self.learner
        vllm = self.vllm_config
        trained = learner.model_name or name
        sampled = vllm.model_name or name
        if trained != sampled:
            key = "learner.model_name" if trained != name else "vllm_config.model_name"
            yield Finding(key, f"the learner has {trained} and vLLM {sampled}; set model_name at the top alone")
        elif trained != name:
            yield Finding("learner.model_name", f"gives way to model_name, {name}, as vllm_config's does", True)
        if learner.total_training_steps not in (None, steps := self.training_iterations):
            yield Finding("learner.total_training_steps", f"gives way to training_iterations, {steps}", True)
        repeated = vllm.lora_config.model_dump(exclude_unset=True) if vllm.lora_config else {}
        for key, value in repeated.items():
            own = learner.lora_cfg.model_dump()[key]
            makes_room = key == "lora_rank" and value > own
            if value != own and not makes_room:
                yield Finding(f"vllm_config.lora_config.{key}", f"gives way to the learner's, {own}", True)
        for key, (source, wish) in PLANNED.items():
            if wish(self) not in (None, attrgetter(key)(self.policy)):
                yield Finding(source, f"gives way to policy.{key}", True)

    def _check_sizes(self, context: Context) -> Iterable[Finding]:
        room = self.replay_buffer.max_buffer_size
        if room < self.batch_size:
            batch = f"{self.batch_size} (learner.local_batch_size × learner.num_gpus)"
            yield Finding("replay_buffer.max_buffer_size", f"{room} turns can never fill a batch of {batch}; raise it")
        if (self.vllm_config.max_tokens or 0) > self.learner.max_generation_len:
            message = "lets replies be longer than learner.max_generation_len, which then only scales the loss"
            yield Finding("vllm_config.max_tokens", message, True)

    def _check_samplers(self, context: Context) -> Iterable[Finding]:
        if self.model_sampler.type != "mirror" and all(self.actors(g) == g.num_players for g in self.env_sampler.train):
            message = "has no seat to fill, since the learner takes all; lower num_actors in env_sampler.train"
            yield Finding("model_sampler.type", message, True)
        if self.action_sampler.type != "default" and not self.val_period:
            yield Finding("action_sampler.type", "is used only in evaluation, and this run has none", True)

    def _check_opponents(self, context: Context) -> Iterable[Finding]:
        games = enumerate(self.env_sampler.eval if self.val_period else ())
        names = {
            f"env_sampler.eval.{i}.fixed_opponent": game.fixed_opponent for i, game in games if game.num_players > 1
        }
        names |= {f"model_sampler.opponents.{i}": name for i, name in enumerate(self.model_sampler.listed())}
        for key, name in names.items():
            try:
                player = fixed_opponent(name, context)
                adapter = read_adapter(context.locate(player.folder)) if player.folder else None
            except InputError as error:
                yield Finding(key, str(error))
                continue
            if adapter:
                yield from (Finding(key, fault) for fault in self._adapter_faults(adapter, context))
            if player.kind == "endpoint" and not (endpoint := self.opponent_endpoint).key():
                message = f"{endpoint.key_variable} is not set here, so games against {name} will not count; export it"
                yield Finding(key, message, True)

    def _adapter_faults(self, adapter: Adapter, context: Context) -> Iterable[str]:
        if adapter.rank > self.policy.generation.vllm_cfg.max_lora_rank:
            yield f"its rank is {adapter.rank}; raise vllm_config.lora_config.lora_rank to that"
        with suppress(InputError):  # the model's own check reports that
            shape = known_shape(self.policy.model_name, context)
            if shape and shape.experts and (others := set(adapter.modules) - set(adaptable(shape))):
                yield f"it adapts {', '.join(sorted(others))}, and with experts tp plays only adapters of the attention"

    def _check_start(self, context: Context) -> Iterable[Finding]:
        for finding in self.checkpoint.findings(self.policy, context):
            yield replace(finding, key=f"checkpoint.{finding.key}")
        whole = self.checkpoint.whole(context)
        done = whole.step if whole else self.checkpoint.iteration
        if done >= self.training_iterations:
            yield Finding("training_iterations", f"counts from 0, and {done} are done already; raise it")

    def _check_wandb(self, context: Context) -> Iterable[Finding]:
        if self.checkpoint.wandb_id and not self.logger.is_enabled("wandb"):
            yield Finding("checkpoint.wandb_id", "has no effect until logger.wandb_enabled is true", True)
