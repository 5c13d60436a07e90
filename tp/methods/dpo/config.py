"""DPO's settings, under NeMo-RL's key names."""

from tp.config.schema import setting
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


class DPOConfig(MethodConfig):
    dpo: DPOLoopConfig = DPOLoopConfig()
    policy: BatchedPolicyConfig
    data: PairData
    checkpointing: CheckpointingConfig = CheckpointingConfig()

    def requirements(self) -> Requirements:
        pairs = self.policy.train_global_batch_size
        return Requirements(loop=self.dpo, samples=2 * pairs, together=2, reference=True)
