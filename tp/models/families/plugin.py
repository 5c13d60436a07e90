"""Registers the built-in model families."""

from tp.extend.family import ModelFamily
from tp.extend.hooks import hookimpl
from tp.models.families import (
    deepseek_v3,
    glm4_moe,
    gpt_oss,
    idefics3,
    llama,
    mistral,
    olmo3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
)


@hookimpl
def tp_model_families() -> list[ModelFamily]:
    dense = [llama.FAMILY, mistral.FAMILY, olmo3.FAMILY, qwen2.FAMILY, qwen3.FAMILY]
    with_experts = [qwen3_moe.FAMILY, gpt_oss.FAMILY, glm4_moe.FAMILY, *deepseek_v3.FAMILIES]
    return [*dense, *with_experts, *qwen3_5.FAMILIES, *qwen_vl.FAMILIES, idefics3.FAMILY]
