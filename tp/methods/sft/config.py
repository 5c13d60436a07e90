"""SFT's settings, under NeMo-RL's key names."""

from tp.config.schema import Section, setting
from tp.data.config import ConversationData
from tp.methods.config import BatchedPolicyConfig, CheckpointingConfig, LoopConfig


class SFTLoopConfig(LoopConfig):
    only_unmask_final: bool = setting(False, "Train only the last assistant turn, and not all of them.", often=True)


class SFTConfig(Section):
    sft: SFTLoopConfig = SFTLoopConfig()
    policy: BatchedPolicyConfig
    data: ConversationData
    checkpointing: CheckpointingConfig = CheckpointingConfig()
