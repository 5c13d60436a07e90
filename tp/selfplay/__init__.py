"""The parts of self-play that can be replaced: their base classes, which are public, and the built-in ones.

It never imports torch. The loop that uses them is in `tp.methods.reinforce`.
"""

from tp.extend.selfplay import SelfPlayComponent
from tp.selfplay.base import (
    BaseActionSampler,
    BaseBuffer,
    BaseEnvSampler,
    BaseFinalTransformation,
    BaseModelSampler,
    BasePromptTemplate,
    BaseSamplingTransformation,
    BaseStepTransformation,
    Checkpoint,
    Game,
    Turn,
)

__all__ = [
    "BaseActionSampler",
    "BaseBuffer",
    "BaseEnvSampler",
    "BaseFinalTransformation",
    "BaseModelSampler",
    "BasePromptTemplate",
    "BaseSamplingTransformation",
    "BaseStepTransformation",
    "Checkpoint",
    "Game",
    "SelfPlayComponent",
    "Turn",
]
