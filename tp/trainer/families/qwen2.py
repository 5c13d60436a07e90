"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace

from tp.extend.family import ModelFamily
from tp.trainer.families import llama

FAMILY = ModelFamily("qwen2", lambda config: replace(llama.shape(config), qkv_bias=True), llama.weights)
