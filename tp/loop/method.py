"""What a method on tp's trainer says of itself, once. The planner, the rehearsal and the training loop all read it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tp.config.common import PoolUser
from tp.data.config import DataConfig
from tp.errors import InputError
from tp.extend.family import Head, ModelShape
from tp.loop.config import BatchedPolicyConfig, CheckpointingConfig, LoopConfig, SampledPolicyConfig
from tp.plan.workload import Demand, PlannedModel, Workload
from tp.trainer.config import PolicyConfig

if TYPE_CHECKING:
    from tp.data.energon.config import EnergonData

NO_LORA_FOR_SCALAR_HEAD = "an adapter would leave the scalar head untrained; set policy.lora_cfg.enabled to false"


@dataclass(frozen=True)
class ModelSpec:
    """A model beside the policy. It has the policy's tokenizer, precision and layout."""

    name: str
    """A Hugging Face model id, or a folder."""
    head: Head = "vocabulary"
    learning_rate: float | None = None
    """The peak, with the policy's optimizer and schedule. None is frozen."""
    _own_tokenizer: bool = False
    """It is given ids of its own, as a reward model is."""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    loop: LoopConfig
    """The method's own section."""
    samples: int
    """Sequences that are trained in one step."""
    together: int = 1
    """Sequences that must share a micro-batch, as the two of a preference pair do."""
    reference: bool = False
    """Whether the log-probs of the initial policy are needed."""
    head: Head = "vocabulary"
    """The policy's. A reward model is trained with a scalar one."""
    models: Mapping[str, ModelSpec] = field(default_factory=dict)
    """The other models by role, such as ``teacher``, ``critic`` or ``reward``."""

    def __post_init__(self) -> None:
        for role, model in self.models.items():
            if role in ("policy", "reference") or not re.fullmatch(r"\w+", role):
                raise InputError(f"a method names a model {role!r}; give it another word than policy or reference")
            if model.head not in ("vocabulary", "scalar"):
                raise InputError(f"a method gives its {role} the head {model.head!r}; choose vocabulary or scalar")

    def workload(self, policy: PolicyConfig, shape_of: Callable[[str], ModelShape]) -> Workload:
        """``shape_of`` takes a role."""
        others = {
            role: PlannedModel(shape_of(role).with_head(model.head), trained=model.learning_rate is not None)
            for role, model in self.models.items()
        }
        if self.head == "scalar" and policy.lora_cfg.enabled:
            raise InputError(NO_LORA_FOR_SCALAR_HEAD)
        work = policy.workload(shape_of("policy").with_head(self.head))
        return replace(work, samples=self.samples, together=self.together, reference=self.reference, others=others)

    def readers_of_policy_ids(self) -> dict[str, str]:
        """The names of those other models, by role."""
        return {role: model.name for role, model in self.models.items() if not model._own_tokenizer}

    def model_names(self, policy: PolicyConfig) -> dict[str, str]:
        """By role. The reference is the policy's again."""
        return {"policy": policy.model_name} | {role: model.name for role, model in self.models.items()}


class MethodConfig(PoolUser):
    """The root of a config on tp's trainer. A subclass declares ``policy``, ``data`` and ``checkpointing``.

    It samples if its policy has ``generation``.
    """

    if TYPE_CHECKING:
        policy: PolicyConfig
        data: DataConfig | EnergonData | None
        checkpointing: CheckpointingConfig

    def requirements(self) -> Requirements:
        raise InputError(
            f"{type(self).__name__} is a tp.MethodConfig, so it must define requirements(); fix its plugin"
        )

    def demand(self) -> Demand:
        """For a plugin of tp 0.1.0 that overrides this, and builds on it."""
        own = self.requirements()
        return Demand(samples=own.samples, together=own.together, reference=own.reference, steps=own.loop.max_num_steps)

    def _rows_in_a_step(self) -> int | None:
        """None where only the method's loop knows."""
        return self.policy.train_global_batch_size if isinstance(self.policy, BatchedPolicyConfig) else None

    def _epochs_in_a_step(self) -> int:
        return 1

    def takes_pool(self) -> bool:
        return isinstance(self.policy, SampledPolicyConfig)
