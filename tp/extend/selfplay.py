"""A short name for a class that self-play can use."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "env_sampler", "model_sampler", "action_sampler", "replay_buffer", "prompt_template", "final", "step", "sampling"
]


@dataclass(frozen=True, kw_only=True)
class SelfPlayComponent:
    name: str
    kind: Kind
    """The config key that it may stand under. The last three are the stages of reward transformations."""
    factory: str
    """The class, as ``package.module:Class``. Importing it must not import torch."""
