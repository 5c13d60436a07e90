"""What a plugin needs to add a model family. The names in ``__all__`` are public, and none of them needs torch."""

from tp.extend.block import Block, StepSettings
from tp.extend.blocks import MLP, Attention, LinearAttention, Norm, Rotary
from tp.extend.experts import Experts
from tp.extend.family import LayerSpec, ModelFamily, ModelShape
from tp.extend.model_config import with_defaults
from tp.extend.weights import HFTensor, Weight

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Experts",
    "HFTensor",
    "LayerSpec",
    "LinearAttention",
    "ModelFamily",
    "ModelShape",
    "Norm",
    "Rotary",
    "StepSettings",
    "Weight",
    "with_defaults",
]
