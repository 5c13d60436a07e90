"""The settings of on-policy distillation, under NeMo-RL's key names."""

from collections.abc import Iterable
from typing import Literal

import tp

_OF_TOP_K = ("kl_type", "mixed_kl_weight")


class DistillationLoopConfig(tp.RLLoopConfig):
    topk_logits_k: int | None = tp.setting(
        64,
        "The loss compares this many of the teacher's likeliest ids; null only the sampled one.",
        ge=2,
        le=512,
        often=True,
    )


class DistillationLossConfig(tp.PolicyLossConfig):
    kl_type: Literal["forward", "reverse", "mixed"] = tp.setting(
        "mixed", "On the top k: KL(teacher ‖ student), KL(student ‖ teacher), or a mix of the two.", often=True
    )
    mixed_kl_weight: float = tp.setting(0.5, "The share of the forward KL in that mix.", ge=0, le=1)

    @property
    def forward_share(self) -> float:
        return {"forward": 1.0, "reverse": 0.0, "mixed": self.mixed_kl_weight}[self.kl_type]


class DistillationConfig(tp.RLConfig):
    needs_rewards = False
    extras = ("teacher",)

    distillation: DistillationLoopConfig = DistillationLoopConfig()
    teacher: tp.NamesModel
    loss_fn: DistillationLossConfig = DistillationLossConfig()
    checkpointing: tp.CheckpointingConfig = tp.CheckpointingConfig()

    def models(self) -> dict[str, tp.ModelSpec]:
        return {"teacher": tp.ModelSpec(self.teacher.model_name)}

    def check(self, context: tp.Context) -> Iterable[tp.Finding]:
        yield from super().check(context)
        defaults = DistillationLossConfig()
        changed = [key for key, value in self.loss_fn if value != getattr(defaults, key)]
        for key in changed:
            if self.distillation.topk_logits_k is None and key in _OF_TOP_K:
                yield tp.Finding(f"loss_fn.{key}", "does nothing, since distillation.topk_logits_k is null", True)
            elif self.distillation.topk_logits_k and key not in _OF_TOP_K:
                fix = "remove it, or set distillation.topk_logits_k to null"
                yield tp.Finding(f"loss_fn.{key}", f"does nothing on the top k; {fix}", warning=True)
        if "mixed_kl_weight" in changed and self.loss_fn.kl_type != "mixed":
            yield tp.Finding("loss_fn.mixed_kl_weight", "does nothing, since kl_type is not mixed", warning=True)
        if self.distillation.reward_shaping.enabled:
            message = "changes only train/reward, since no reward is trained on; for that, give tp/grpo a teacher"
            yield tp.Finding("distillation.reward_shaping.enabled", message, warning=True)
