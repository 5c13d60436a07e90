"""GRPO's keys."""

from collections.abc import Iterable
from typing import Literal

from tp import Context, Finding, setting
from tp.data.config import PromptData
from tp.rewards.config import RewardConfig, ScoringConfig
from tp_trl.config import TrainerConfig


class GRPOConfig(TrainerConfig):
    data: PromptData
    rewards: list[RewardConfig] = setting([RewardConfig(name="math")], "What scores a completion.", min_length=1)
    scoring: ScoringConfig = ScoringConfig()
    num_generations: int = setting(8, "Completions for each prompt.", ge=2, often=True)
    max_completion_length: int = setting(512, "Most tokens in a completion.", ge=1, often=True)
    temperature: float = setting(1.0, "The temperature of sampling.", gt=0)
    top_p: float = setting(1.0, "Samples from the likeliest tokens that make up this share.", gt=0, le=1)
    top_k: int = setting(0, "Samples from this many tokens; 0 is all.", ge=0)
    beta: float = setting(0.0, "Weight of the KL penalty; 0 needs no reference model.", ge=0, often=True)
    epsilon: float = setting(0.2, "How far below 1 a ratio is clipped.", gt=0, lt=1)
    epsilon_high: float | None = setting(None, "How far above 1; null is epsilon.", gt=0)
    num_iterations: int = setting(1, "Updates on each batch of completions.", ge=1)
    loss_type: Literal["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"] = setting(
        "dapo", "The loss, and what it is divided by."
    )
    scale_rewards: Literal["group", "batch", "none"] = setting("group", "Whose deviation divides an advantage.")
    importance_sampling_level: Literal["token", "sequence"] = setting("token", "What has a ratio of its own.")
    mask_truncated_completions: bool = setting(False, "Leave completions that were cut out of the loss.")
    use_vllm: bool = setting(False, "Sample with vLLM, inside each rank. It needs GPUs.")
    vllm_gpu_memory_utilization: float = setting(0.3, "vLLM's share of a GPU's memory.", gt=0, lt=1)

    def check(self, context: Context) -> Iterable[Finding]:
        if (ranks := context.devices) and not self.extra.keys() & {"generation_batch_size", "steps_per_generation"}:
            batch = self.per_device_train_batch_size * self.gradient_accumulation_steps * ranks
            if batch % self.num_generations:
                made_of = f"per_device_train_batch_size × gradient_accumulation_steps × {ranks} rank(s)"
                yield Finding("num_generations", f"must divide a step's {batch} completions ({made_of})")
            held = self.data.holdout or any(one.split_validation_size for one in self.data.sources("train").values())
            group = self.extra.get("num_generations_eval") or self.num_generations
            if (
                (self.data.validation or held)
                and isinstance(group, int)
                and self.per_device_eval_batch_size * ranks % group
            ):
                yield Finding("per_device_eval_batch_size", f"times {ranks} rank(s) must be a multiple of {group}")
        for number, reward in enumerate(self.rewards):
            if reward.pass_mark is not None:
                yield Finding(f"rewards.{number}.pass_mark", "does nothing, since TRL logs no accuracy", warning=True)
        yield from super().check(context)
