"""Qwen3: Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from tp.extend.family import ModelFamily, Weight
from tp.trainer.families import llama
from tp.trainer.families.llama import OURS, THEIRS

WEIGHTS = (
    *llama.WEIGHTS,
    Weight(OURS + "self_attention.q_layernorm.weight", (THEIRS + "self_attn.q_norm.weight",)),
    Weight(OURS + "self_attention.k_layernorm.weight", (THEIRS + "self_attn.k_norm.weight",)),
)

FAMILY = ModelFamily("qwen3", lambda config: replace(llama.shape(config), qk_norm=True), WEIGHTS)
