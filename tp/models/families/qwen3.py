"""Qwen3: Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from tp.extend.family import ModelFamily
from tp.models.families import llama

FAMILY = ModelFamily("qwen3", lambda config: replace(llama.shape(config), qk_norm=True), llama.weights)
