"""OLMo 3: norms after each block and not before it, a norm over all heads' queries and keys, and windows."""

from dataclasses import replace
from typing import Any

from tp.errors import InputError
from tp.families import LayerSpec, ModelFamily, ModelShape, with_defaults
from tp.models.families import llama

_DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": 4096}
_THETA = 500000.0


def shape(given: llama.Config) -> ModelShape:
    config = with_defaults(given, _DEFAULTS)
    return llama.decoder(config, [_layer(config, kind) for kind in llama.layer_types(config, period=4)])


def _layer(config: llama.Config, kind: str) -> LayerSpec:
    attention = llama.attention(config, _rope(config, kind))
    return LayerSpec(
        self_attention=replace(
            attention,
            window=config["sliding_window"] if kind == llama.SLIDING else None,
            qk_norm=llama.norm(config, "qk_norm", attention.head_dim),
            qk_norm_spans_heads=True,
        ),
        post_self_attn_layernorm=llama.norm(config, "post_attention_layernorm"),
        mlp=llama.mlp(config),
        post_mlp_layernorm=llama.norm(config, "post_feedforward_layernorm"),
    )


def _rope(config: llama.Config, kind: str) -> dict[str, Any]:
    """As in transformers, the older keys ``rope_theta`` and ``rope_scaling`` are for the layers with no window."""
    by_kind = config.get("rope_parameters") or {}
    if by_kind.keys() - {llama.SLIDING, llama.FULL}:
        raise InputError(f"the model's rope_parameters are not by layer type; put them under {llama.FULL}")
    rope = {"rope_theta": config.get("rope_theta", _THETA) if kind == llama.FULL else _THETA}
    rope |= by_kind.get(kind) or {}
    if kind == llama.FULL:
        rope |= config.get("rope_scaling") or {}
    rope.setdefault("rope_type", "default")
    return rope


FAMILY = ModelFamily("olmo3", shape)
