"""Settings that the methods on tp's trainer share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import field_validator

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.inference.config import GenerationConfig
from tp.models.shapes import check_sampling
from tp.plan.choice import resolve_auto
from tp.plan.workload import Workload
from tp.trainer.config import PolicyConfig


class LoopConfig(Section):
    """The length of a run, and when it validates. A method's own section (``grpo``, ``sft``) extends it."""

    max_num_steps: int = setting(1_000_000, "The run ends after this many steps.", ge=1, often=True)
    max_num_epochs: int = setting(1, "The run ends after this many passes over the data.", ge=1, often=True)
    val_period: int = setting(10, "Steps between validations; 0 is never.", ge=0)
    val_at_start: bool = setting(False, "Validate before the first step, as step 0.")
    val_at_end: bool = setting(True, "Validate after the last step.")
    max_val_samples: int | None = setting(256, "Most rows to validate on; null is all.", ge=1)
    seed: int = setting(42, "The seed of every random draw.", ge=0, lt=2**32)

    @property
    def trains_last_turn_only(self) -> bool:
        return False

    def miniature(self) -> dict[str, Any]:
        """Enough epochs for two steps on a single row."""
        length = {"max_num_steps": 2, "max_num_epochs": 16}
        return length | {"val_period": 0, "val_at_start": False, "val_at_end": True, "max_val_samples": 4}


class CheckpointingConfig(Section):
    enabled: bool = setting(True, "Without checkpoints a run leaves no weights, and restarts from step 1.")
    save_period: int = setting(10, "Steps between checkpoints. The last step is always saved.", ge=1)
    in_background: bool = setting(
        True, "Keep training while a checkpoint is written from host memory. The run waits for its last checkpoint."
    )
    keep_top_k: int | None = setting(3, "Best checkpoints to keep besides the latest; null keeps all.", ge=0)
    metric_name: str | None = setting("val/loss", "The metric that ranks checkpoints; null ranks by step.")
    higher_is_better: bool = setting(False, "Whether a larger value of metric_name is better.")

    @field_validator("metric_name")
    @classmethod
    def _accept_colon(cls, name: str | None) -> str | None:
        return name and name.replace(":", "/", 1)  # NeMo-RL writes val:accuracy

    def check(self, context: Context) -> Iterable[Finding]:
        better = {"loss": False, "accuracy": True, "reward": True}.get((self.metric_name or "").rpartition("/")[2])
        if better is not None and better != self.higher_is_better:
            message = f"the checkpoints with the worst {self.metric_name} are kept; set it to {str(better).lower()}"
            yield Finding("higher_is_better", message, warning=True)

    def check_metric(self, lacking: tuple[str, ...], instead: str) -> Iterable[Finding]:
        """For a method that holds this section as ``checkpointing``, and does not log the ``lacking`` metrics."""
        name = self.metric_name or ""
        if name in lacking or (name and not name.startswith(("train/", "val/", "perf/"))):
            message = f"this method logs no {name}, so no checkpoint would be the best; choose one such as {instead}"
            yield Finding("checkpointing.metric_name", message, warning=True)

    def miniature(self) -> dict[str, Any]:
        return {"enabled": True, "keep_top_k": None}


class BatchedPolicyConfig(PolicyConfig):
    """A policy that trains on rows as they are read."""

    train_global_batch_size: int = setting(32, "Rows in one step.", ge=1, often=True)

    def miniature(self) -> dict[str, Any]:
        return super().miniature() | {"train_global_batch_size": min(2, self.train_global_batch_size)}


class SampledPolicyConfig(PolicyConfig):
    """A policy that vLLM samples from."""

    generation: GenerationConfig = GenerationConfig()

    def _replays_routes(self) -> bool:
        return False

    def workload(self, shape: ModelShape) -> Workload:
        longest = min(self.generation.max_new_tokens or self.max_total_sequence_length, self.max_total_sequence_length)
        return replace(super().workload(shape), new_tokens=longest)

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        if (self.generation.max_new_tokens or 0) > self.max_total_sequence_length:
            limit = f"max_total_sequence_length ({self.max_total_sequence_length})"
            yield Finding("generation.max_new_tokens", f"is never reached, since {limit} cuts first; raise that", True)
        size = resolve_auto(self.generation.vllm_cfg).tensor_parallel_size
        key = "generation.vllm_cfg.tensor_parallel_size"
        devices = context.samplers or context.devices
        if devices is not None and devices % size:
            whose = "rollout pool's" if context.samplers else "profile's"
            yield Finding(key, f"{size} does not divide the {whose} {devices} devices; lower it")
        if context.samplers and self.generation.offload_optimizer is True:
            yield Finding("generation.offload_optimizer", "does nothing with a rollout pool; set it to auto", True)
        try:
            shape = self.known_shape(context)
        except InputError:
            return  # reported above
        try:
            check_sampling(shape)
        except InputError as error:
            yield Finding("model_name", str(error))
        if shape is not None and shape.vision and not shape.language_model:
            yield Finding("model_name", f"tp cannot sample from a {shape.family} model; train it with SFT or DPO")
        if shape is not None and size not in (sizes := shape.tensor_parallel_sizes):
            yield Finding(key, f"{size} does not divide this model's heads; choose from {sizes}")
