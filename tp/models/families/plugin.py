"""Registers the built-in model families."""

from tp.extend.family import ModelFamily
from tp.extend.hooks import hookimpl
from tp.models.families import idefics3, llama, qwen2, qwen3, qwen3_5, qwen3_moe, qwen_vl


@hookimpl
def tp_model_families() -> list[ModelFamily]:
    text = [llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY, qwen3_moe.FAMILY]
    return [*text, *qwen3_5.FAMILIES, *qwen_vl.FAMILIES, idefics3.FAMILY]
