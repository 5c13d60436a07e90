"""Gemma 3's text models."""

from collections.abc import Mapping
from typing import Any

import tp
from tp.families import MLP, Attention, LayerSpec, ModelFamily, ModelShape, Norm, Rotary, with_defaults

LOCAL, GLOBAL = "sliding_attention", "full_attention"
_UNSUPPORTED = (
    "attention_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
"""transformers' own, which a config.json may leave out."""


def shape(given: Mapping[str, Any]) -> ModelShape:
    config = with_defaults(given, _DEFAULTS)
    for key in _UNSUPPORTED:
        if config.get(key):
            raise tp.InputError(f"the model sets {key}, which tp-gemma does not support; choose a variant without it")
    require_gelu(config)
    return ModelShape(
        family=config["model_type"],
        layer_specs=tuple(_layer(config, kind) for kind in _layer_types(config)),
        final_norm=_norm(config, "norm"),
        hidden=config["hidden_size"],
        vocab=config["vocab_size"],
        tied=config["tie_word_embeddings"],
        max_positions=config["max_position_embeddings"],
        embedding_scale=config["hidden_size"] ** 0.5,
    )


def require_gelu(config: Mapping[str, Any]) -> None:
    if (activation := config["hidden_activation"]) != "gelu_pytorch_tanh":
        raise tp.InputError(f"the model's hidden_activation is {activation}, and tp-gemma has only gelu_pytorch_tanh")


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    numbers = range(config["num_hidden_layers"])
    if kinds := config.get("layer_types"):
        return [kinds[number] for number in numbers]
    return [LOCAL if (number + 1) % config["sliding_window_pattern"] else GLOBAL for number in numbers]


def _layer(config: Mapping[str, Any], kind: str) -> LayerSpec:
    attention = Attention(
        name="self_attn",
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        rotary=_rotary(config, kind),
        window=config["sliding_window"] if kind == LOCAL else None,
        scale=config["query_pre_attn_scalar"] ** -0.5,
        qk_norm=_norm(config, "qk_norm", "head_dim"),
    )
    return LayerSpec(
        input_layernorm=_norm(config, "input_layernorm"),
        self_attention=attention,
        post_self_attn_layernorm=_norm(config, "post_attention_layernorm"),
        pre_mlp_layernorm=_norm(config, "pre_feedforward_layernorm"),
        mlp=MLP(name="mlp", hidden=config["hidden_size"], ffn=config["intermediate_size"], activation="gelu_tanh"),
        post_mlp_layernorm=_norm(config, "post_feedforward_layernorm"),
    )


def _norm(config: Mapping[str, Any], name: str, size_key: str = "hidden_size") -> Norm:
    return Norm(name=name, hidden=config[size_key], eps=config["rms_norm_eps"], zero_centred=True)


def _rotary(config: Mapping[str, Any], kind: str) -> Rotary:
    """The published configs have the older keys, whose scaling is for the global layers alone."""
    theta = config["rope_local_base_freq" if kind == LOCAL else "rope_theta"]
    parameters = {"rope_type": "default", "rope_theta": theta}
    parameters |= (config.get("rope_parameters") or {}).get(kind) or {}
    if kind == GLOBAL:
        parameters |= config.get("rope_scaling") or {}
    parameters["rope_type"] = parameters.pop("type", parameters["rope_type"])
    return Rotary(head_dim=config["head_dim"], max_positions=config["max_position_embeddings"], parameters=parameters)


FAMILY = ModelFamily("gemma3_text", shape, harmless_keys=("cache_implementation", "sliding_window_pattern"))
