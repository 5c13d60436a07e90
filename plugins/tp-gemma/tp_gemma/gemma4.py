"""Gemma 4's language model, dense or with experts. Its global layers have larger heads than those with a window."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tp
from tp.families import MLP, Attention, LayerSpec, ModelFamily, ModelShape, Norm, Rotary, with_defaults
from tp_gemma.blocks import ExpertsBesideMLP, LayerScalar
from tp_gemma.gemma3 import GLOBAL, LOCAL, require_gelu

Config = Mapping[str, Any]
_PREFIX = "model.language_model."
_TOWERS = ("model.vision_tower.*", "model.embed_vision.*", "model.audio_tower.*", "model.embed_audio.*")
_DEFAULTS = {
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size": 262_144,
}
"""transformers' own, which a config.json may leave out."""
_ROPE = {
    LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_HARMLESS_KEYS = (
    *("vision_config", "audio_config", "vision_soft_tokens_per_image"),
    *("vocab_size_per_layer_input", "use_double_wide_mlp"),  # these count only in the small models
    *("num_experts", "top_k_experts", "moe_intermediate_size", "num_global_key_value_heads"),  # where they are off
)


def shape(config: Config) -> ModelShape:
    """As it is published, with its towers."""
    text = text_shape(config.get("text_config") or config)
    tied = config.get("tie_word_embeddings", text.tied)
    return replace(
        text, family=config["model_type"], tied=tied, prefix=_PREFIX, other_prefixes=(), unused_tensors=_TOWERS
    )


def text_shape(given: Config) -> ModelShape:
    config = with_defaults(given, _DEFAULTS)
    _refuse_variants(config)
    return ModelShape(
        family="gemma4_text",
        layer_specs=tuple(_layer(config, number, kind) for number, kind in enumerate(_layer_types(config))),
        final_norm=_norm(config, "norm"),
        hidden=config["hidden_size"],
        vocab=config["vocab_size"],
        tied=config["tie_word_embeddings"],
        max_positions=config["max_position_embeddings"],
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=config.get("final_logit_softcapping"),
        language_model="Gemma4ForCausalLM",
        other_prefixes=(_PREFIX,),
    )


def _refuse_variants(config: Config) -> None:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.get(key):
            raise tp.InputError(f"the model sets {key}, as E2B and E4B do, and tp-gemma has not; take 26B-A4B or 31B")
    if config.get("attention_bias") or config.get("use_bidirectional_attention") == "all":
        raise tp.InputError("tp-gemma has only causal attention with no bias; choose a variant with that")
    require_gelu(config)


def _layer_types(config: Config) -> list[str]:
    """transformers makes the last layer global, whatever the config says."""
    numbers = range(config["num_hidden_layers"] - 1)
    kinds = config.get("layer_types") or [LOCAL if (number + 1) % 6 else GLOBAL for number in numbers]
    return [*(kinds[number] for number in numbers), GLOBAL]


def _layer(config: Config, number: int, kind: str) -> LayerSpec:
    hidden = config["hidden_size"]
    mlp = MLP(name="mlp", hidden=hidden, ffn=config["intermediate_size"], activation="gelu_tanh")
    layer = LayerSpec(
        input_layernorm=_norm(config, "input_layernorm"),
        self_attention=_attention(config, number, kind),
        post_self_attn_layernorm=_norm(config, "post_attention_layernorm"),
        pre_mlp_layernorm=_norm(config, "pre_feedforward_layernorm"),
        mlp=mlp,
        post_mlp_layernorm=_norm(config, "post_feedforward_layernorm"),
        output=LayerScalar(name="", hidden=hidden),
    )
    if not config.get("enable_moe_block"):
        return layer
    experts = ExpertsBesideMLP(
        name="",
        hidden=hidden,
        count=config["num_experts"],
        active=config["top_k_experts"],
        ffn=config["moe_intermediate_size"],
        renormalize=True,
        activation="gelu_tanh",
        stacked=True,
        dense=mlp,
        eps=config["rms_norm_eps"],
    )
    return replace(layer, pre_mlp_layernorm=None, mlp=experts)


def _attention(config: Config, number: int, kind: str) -> Attention:
    sizes = {key: config[key] for key in ("head_dim", "num_key_value_heads")} | _own_sizes(config, number, kind)
    head_dim = sizes["head_dim"]
    rope = (config.get("rope_parameters") or _ROPE)[kind]
    if rope["rope_type"] == "default":  # which turns whole heads
        rope = {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
    if rope["rope_type"] != "proportional" and rope.get("partial_rotary_factor", 1) != 1:
        raise tp.InputError(
            f"Gemma 4's {kind} has proportional RoPE, which {rope['rope_type']} cannot stretch; remove it"
        )
    return Attention(
        name="self_attn",
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=sizes["num_key_value_heads"],
        head_dim=head_dim,
        rotary=Rotary(head_dim=head_dim, max_positions=config["max_position_embeddings"], parameters=rope),
        window=config["sliding_window"] if kind == LOCAL else None,
        scale=1.0,
        qk_norm=Norm(name="qk_norm", hidden=head_dim, eps=config["rms_norm_eps"]),
        value_norm_eps=config["rms_norm_eps"],
        values_from_keys=kind == GLOBAL and config.get("attention_k_eq_v", False),
    )


def _own_sizes(config: Config, number: int, kind: str) -> dict[str, int]:
    """The published configs have keys for the global layers. transformers saves the sizes layer by layer."""
    if "per_layer_config" in config:
        own: dict[str, int] = {int(key): one for key, one in config["per_layer_config"].items()}.get(number, {})
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise tp.InputError(f"the model's per_layer_config sets {min(others)}, which tp-gemma does not follow")
        return own
    if kind == LOCAL:
        return {}
    sizes = {"head_dim": config["global_head_dim"]}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config["num_global_key_value_heads"]
    return sizes


def _norm(config: Config, name: str) -> Norm:
    return Norm(name=name, hidden=config["hidden_size"], eps=config["rms_norm_eps"])


FAMILIES = [ModelFamily("gemma4", shape, _HARMLESS_KEYS), ModelFamily("gemma4_text", text_shape, _HARMLESS_KEYS)]
