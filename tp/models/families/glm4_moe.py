"""GLM-4.5 to 4.7: plain attention, dense first layers, and then experts that are routed as DeepSeek-V3's are."""

from dataclasses import replace

from tp.families import ModelFamily, ModelShape, with_defaults
from tp.models.families import deepseek_v3, llama, qwen3

_DEFAULTS = {
    "first_k_dense_replace": 1,
    "n_group": 1,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.0,
    "topk_group": 1,
}


def shape(given: llama.Config) -> ModelShape:
    config = with_defaults(given, _DEFAULTS)
    attention = llama.attention(config, llama.rope_parameters(config))
    attention = replace(attention, qkv_bias=config.get("attention_bias", False))
    if config.get("use_qk_norm"):
        attention = qwen3.with_qk_norm(config, attention)
    return deepseek_v3.decoder(config, attention, deepseek_v3.first_dense(config))


FAMILY = ModelFamily("glm4_moe", shape, deepseek_v3.HARMLESS_KEYS)
