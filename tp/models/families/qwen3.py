"""Qwen3: Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from tp.families import Attention, ModelFamily, ModelShape
from tp.models.families import llama, qwen2


def shape(config: llama.Config) -> ModelShape:
    return llama.uniform(config, with_qk_norm(config, llama.attention(config)))


def with_qk_norm(config: llama.Config, attention: Attention, *, zero_centred: bool = False) -> Attention:
    return replace(attention, qk_norm=llama.norm(config, "qk_norm", attention.head_dim, zero_centred=zero_centred))


FAMILY = ModelFamily("qwen3", shape, qwen2.HARMLESS_KEYS)
