"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tp.extend.family import ModelFamily, ModelShape
from tp.models.families import llama


def shape(config: Mapping[str, Any]) -> ModelShape:
    model = replace(llama.shape(config), qkv_bias=True)
    if model.head_dim == (assumed := model.hidden // model.heads):
        return model
    # vLLM 0.32.0 ignores the key, and cuts larger weights to its own size without a word.
    return replace(model, sampling_fault=f"its head_dim is {model.head_dim}, and vLLM would take {assumed}")


FAMILY = ModelFamily("qwen2", shape, llama.weights)
