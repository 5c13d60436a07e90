"""DPO's settings, under NeMo-RL's key names."""

from collections.abc import Iterable

from tp.config.schema import Context, Finding, setting
from tp.data.config import PairData
from tp.loop.config import BatchedPolicyConfig, CheckpointingConfig, LoopConfig
from tp.loop.method import MethodConfig, Requirements


class DPOLoopConfig(LoopConfig):
    reference_policy_kl_penalty: float = setting(
        0.05, "β: the larger, the closer the policy stays to the initial model.", gt=0, often=True
    )
    preference_loss_weight: float = setting(1.0, "Weight of the preference loss.", ge=0)
    preference_average_log_probs: bool = setting(False, "Divide a response's reward by its length.")
    sft_loss_weight: float = setting(0.0, "Weight of an SFT loss on the chosen response.", ge=0, often=True)
    sft_average_log_probs: bool = setting(False, "Divide the SFT loss by the response's length.")

    def check(self, context: Context) -> Iterable[Finding]:
        if not self.preference_loss_weight:
            harm = "the rejected responses play no part" if self.sft_loss_weight else "the loss is 0"
            yield Finding("preference_loss_weight", f"is 0, so {harm}; raise it", warning=True)


class DPOConfig(MethodConfig):
    dpo: DPOLoopConfig = DPOLoopConfig()
    policy: BatchedPolicyConfig
    data: PairData
    checkpointing: CheckpointingConfig = CheckpointingConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        return self.checkpointing.check_metric(("val/reward",), "val/loss")

    def requirements(self) -> Requirements:
        pairs = self.policy.train_global_batch_size
        return Requirements(loop=self.dpo, samples=2 * pairs, together=2, reference=True)
