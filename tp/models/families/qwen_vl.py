"""Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 behind a vision tower, with rotary positions in time, height and width."""

from dataclasses import replace
from typing import Any

from tp.families import Attention, ModelFamily, ModelShape
from tp.models.families import llama, qwen3


def text_config(config: llama.Config) -> llama.Config:
    return {**config.get("text_config", {}), **config}


def attention(text: llama.Config, sections: list[int], *, interleaved: bool) -> Attention:
    """``sections`` says how many pairs of a head turn with each axis, unless the config does."""
    given = text.get("rope_parameters") or text.get("rope_scaling") or {}
    rope: dict[str, Any] = {"mrope_section": sections, **given}
    if "mrope" in (rope.get("type"), rope.get("rope_type")):  # an older name for the default
        rope["rope_type"] = "default"
    block = llama.attention({**text, "rope_parameters": rope})
    sections = rope["mrope_section"]
    if interleaved:
        pairs = range(int(block.head_dim * rope.get("partial_rotary_factor", 1)) // 2)
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return replace(block, rotary=replace(block.rotary, axes=tuple(axes)))


def _qwen2_5(config: llama.Config) -> ModelShape:
    text = text_config(config)
    block = replace(attention(text, [16, 24, 24], interleaved=False), qkv_bias=True)
    return replace(llama.uniform(text, block), vision="qwen")


def _qwen3(config: llama.Config) -> ModelShape:
    text = text_config(config)
    block = qwen3.with_qk_norm(text, attention(text, [24, 20, 20], interleaved=True))
    return replace(llama.uniform(text, block), vision="qwen", prefix="model.language_model.")


FAMILIES = [ModelFamily("qwen2_5_vl", _qwen2_5), ModelFamily("qwen3_vl", _qwen3)]
