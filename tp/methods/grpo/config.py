"""GRPO's settings, under NeMo-RL's key names."""

from collections.abc import Iterable
from typing import Literal

import tp


class EstimatorConfig(tp.CodeConfig):
    folder = "common/advantages"
    built_in = ("grpo", "gdpo")
    name: str = tp.setting("grpo", "grpo, gdpo, common/advantages/FILE.py:FUNCTION, or package.module:FUNCTION.")
    normalize_advantages: bool | Literal["auto"] = tp.setting(
        "auto", "Whiten the advantages over the whole rollout. auto does so for gdpo."
    )

    @property
    def whitens(self) -> bool:
        return self.name == "gdpo" if self.normalize_advantages == "auto" else self.normalize_advantages


class GRPOLoopConfig(tp.RLLoopConfig):
    num_generations_per_prompt: int = tp.setting(
        16, "Samples for each prompt: the size of a group.", ge=2, often=True, also=["grpo.num_generations"]
    )
    normalize_rewards: bool = tp.setting(True, "Divide advantages by the standard deviation of the whole group.")
    use_leave_one_out_baseline: bool = tp.setting(True, "Compare a sample with the mean of the others in its group.")
    adv_estimator: EstimatorConfig = EstimatorConfig()

    def check(self, context: tp.Context) -> Iterable[tp.Finding]:
        yield from super().check(context)
        if self.adv_estimator.name not in EstimatorConfig.built_in:
            for key in [key for key in ("normalize_rewards", "use_leave_one_out_baseline") if not getattr(self, key)]:
                yield tp.Finding(key, "does nothing, since adv_estimator is your own; remove it", warning=True)


class TeacherConfig(tp.NamesModel):
    model_name: str = tp.setting(..., "The teacher's Hugging Face model id, or its folder.", min_length=1)
    advantage_weight: float = tp.setting(
        1.0, "Each token's advantage gains this times the teacher's log-prob less the policy's.", gt=0
    )


class GRPOConfig(tp.RLConfig):
    extras = ("teacher",)

    grpo: GRPOLoopConfig = GRPOLoopConfig()
    teacher: TeacherConfig | None = tp.setting(None, "A frozen model with the policy's tokenizer, to distil from.")
    checkpointing: tp.CheckpointingConfig = tp.CheckpointingConfig()
    """A plugin that extends this schema keeps these defaults. The recipe's template ranks by accuracy."""

    def models(self) -> dict[str, tp.ModelSpec]:
        # A plugin's subclass may have a `teacher` of its own.
        return {"teacher": tp.ModelSpec(self.teacher.model_name)} if isinstance(self.teacher, TeacherConfig) else {}
