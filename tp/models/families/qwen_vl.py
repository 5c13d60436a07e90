"""Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 behind a vision tower, with rotary positions in time, height and width."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tp.extend.family import ModelFamily, ModelShape
from tp.models.families import llama


def language_model(config: Mapping[str, Any], sections: list[int], interleaved: bool) -> ModelShape:
    """``sections`` says how many pairs of a head turn with each axis, unless the config does."""
    text = {**config.get("text_config", {}), **config}
    rope: dict[str, Any] = {
        "mrope_section": sections,
        **(text.get("rope_parameters") or text.get("rope_scaling") or {}),
    }
    if "mrope" in (rope.get("type"), rope.get("rope_type")):  # an older name for the default
        rope["rope_type"] = "default"
    shape = llama.shape(text | {"rope_parameters": rope})
    sections = rope["mrope_section"]
    if interleaved:
        pairs = range(int(shape.head_dim * rope.get("partial_rotary_factor", 1)) // 2)
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return replace(shape, vision="qwen", rope_axes=tuple(axes))


def _qwen2_5(config: Mapping[str, Any]) -> ModelShape:
    return replace(language_model(config, [16, 24, 24], interleaved=False), qkv_bias=True)


def _qwen3(config: Mapping[str, Any]) -> ModelShape:
    shape = language_model(config, [24, 20, 20], interleaved=True)
    return replace(shape, prefix="model.language_model.", qk_norm=True)


FAMILIES = [ModelFamily("qwen2_5_vl", _qwen2_5, llama.weights), ModelFamily("qwen3_vl", _qwen3, llama.weights)]
