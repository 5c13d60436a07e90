"""The public base classes of the parts of self-play that can be replaced.

It never imports torch. The built-in parts, and the loop that uses them, are in `tp.methods.reinforce`.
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
