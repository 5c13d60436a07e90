"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace

from tp.errors import InputError
from tp.families import ModelFamily, ModelShape
from tp.models.families import llama

HARMLESS_KEYS = ("sliding_window", "max_window_layers")
"""They count only under ``use_sliding_window``, which is refused."""


def shape(config: llama.Config) -> ModelShape:
    if config.get("attention_bias"):
        raise InputError("the model sets attention_bias, which tp does not support; choose a variant without it")
    attention = replace(llama.attention(config), qkv_bias=True)
    model = llama.uniform(config, attention)
    assumed = model.hidden // attention.heads
    if attention.head_dim == assumed:
        return model
    # vLLM 0.32.0 ignores the key, and cuts larger weights to its own size without a word.
    return replace(model, sampling_fault=f"its head_dim is {attention.head_dim}, and vLLM would take {assumed}")


FAMILY = ModelFamily("qwen2", shape, HARMLESS_KEYS)
