"""The settings of a reward model's training, under NeMo-RL's key names."""

from collections.abc import Iterable

from tp.config.schema import Context, Finding
from tp.data.config import PairData
from tp.loop.config import BatchedPolicyConfig, CheckpointingConfig, LoopConfig
from tp.loop.method import NO_LORA_FOR_SCALAR_HEAD, MethodConfig, Requirements


class RMConfig(MethodConfig):
    rm: LoopConfig = LoopConfig()
    policy: BatchedPolicyConfig
    data: PairData
    checkpointing: CheckpointingConfig = CheckpointingConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        yield from self.checkpointing.check_metric(("val/reward",), "val/loss")
        if self.policy.lora_cfg.enabled:
            yield Finding("policy.lora_cfg.enabled", NO_LORA_FOR_SCALAR_HEAD)

    def requirements(self) -> Requirements:
        return Requirements(loop=self.rm, samples=2 * self.policy.train_global_batch_size, together=2, head="scalar")
