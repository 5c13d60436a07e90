"""Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 behind a vision tower, with rotary positions in time, height and width."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

from tp.families import Attention, ModelFamily, ModelShape
from tp.models.families import llama, qwen2, qwen3

HARMLESS_KEYS = (*qwen2.HARMLESS_KEYS, "vision_config")
"""The vision tower is transformers' own."""


def text_config(config: llama.Config) -> llama.Config:
    """As in transformers, only the tying of weights is read outside ``text_config``, where there is one."""
    if not (text := config.get("text_config")):
        return config
    tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    return ChainMap({"model_type": config["model_type"], "tie_word_embeddings": tied}, text)


def attention(text: llama.Config, defaults: dict[str, Any], *, interleaved: bool) -> Attention:
    """``defaults`` are the family's rope parameters. Its ``mrope_section`` has the pairs that turn with each axis."""
    rope = defaults | llama.rope_parameters(text, defaults["rope_theta"])
    if rope["rope_type"] == "mrope":  # an older name for the default
        rope["rope_type"] = "default"
    block = llama.attention(text, rope)
    sections = rope["mrope_section"]
    if interleaved:
        pairs = range(int(block.head_dim * rope.get("partial_rotary_factor", 1)) // 2)
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return replace(block, rotary=replace(block.rotary, axes=tuple(axes)))


def with_tower(model: ModelShape, prefix: str) -> ModelShape:
    tower = ("visual.*", "model.visual.*")
    return replace(model, vision="qwen", prefix=prefix, unused_tensors=(*model.unused_tensors, *tower))


def _qwen2_5(config: llama.Config) -> ModelShape:
    text = text_config(config)
    block = replace(
        attention(text, {"mrope_section": [16, 24, 24], "rope_theta": 1e6}, interleaved=False), qkv_bias=True
    )
    return with_tower(llama.uniform(text, block), "model.")


def _qwen3(config: llama.Config) -> ModelShape:
    text = text_config(config)
    block = qwen3.with_qk_norm(
        text, attention(text, {"mrope_section": [24, 20, 20], "rope_theta": 5e5}, interleaved=True)
    )
    return with_tower(llama.uniform(text, block), "model.language_model.")


FAMILIES = [ModelFamily("qwen2_5_vl", _qwen2_5, HARMLESS_KEYS), ModelFamily("qwen3_vl", _qwen3, HARMLESS_KEYS)]
