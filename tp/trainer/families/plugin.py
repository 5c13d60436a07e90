"""Registers the built-in model families."""

from tp.extend.family import ModelFamily
from tp.extend.hooks import hookimpl
from tp.trainer.families import llama, qwen2, qwen3, qwen3_5, qwen3_moe


@hookimpl
def tp_model_families() -> list[ModelFamily]:
    return [llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY, qwen3_moe.FAMILY, qwen3_5.FAMILY]
