"""Llama 2 and 3, and models of their build such as SmolLM2. Other dense families start from this one."""

from collections.abc import Mapping
from typing import Any

from tp.errors import InputError
from tp.extend.family import ModelFamily, ModelShape, Weight

OURS, THEIRS = "decoder.layers.{layer}.", "model.layers.{layer}."
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def shape(config: Mapping[str, Any]) -> ModelShape:
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
        if config.get(key):
            raise InputError(f"the model sets {key}, which tp does not support; choose a variant without it")
    if config.get("hidden_act", "silu") != "silu":
        raise InputError(f"the model's hidden_act is {config['hidden_act']}, and tp supports only silu")
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] not in _ROPE_TYPES:
        raise InputError(f"the model's rope_type is {rope['rope_type']}, and tp supports {', '.join(_ROPE_TYPES)}")
    heads = config["num_attention_heads"]
    return ModelShape(
        family=config["model_type"],
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        ffn=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        tied=config.get("tie_word_embeddings", False),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=config["max_position_embeddings"],
    )


def qkv(kind: str) -> Weight:
    sources = tuple(f"{THEIRS}self_attn.{part}_proj.{kind}" for part in "qkv")
    return Weight(f"{OURS}self_attention.linear_qkv.{kind}", sources, "qkv")


WEIGHTS = (
    Weight("embedding.word_embeddings.weight", ("model.embed_tokens.weight",), "vocabulary"),
    Weight(OURS + "input_layernorm.weight", (THEIRS + "input_layernorm.weight",)),
    qkv("weight"),
    Weight(OURS + "self_attention.linear_proj.weight", (THEIRS + "self_attn.o_proj.weight",), "columns"),
    Weight(OURS + "pre_mlp_layernorm.weight", (THEIRS + "post_attention_layernorm.weight",)),
    Weight(OURS + "mlp.linear_fc1.weight", (THEIRS + "mlp.gate_proj.weight", THEIRS + "mlp.up_proj.weight"), "rows"),
    Weight(OURS + "mlp.linear_fc2.weight", (THEIRS + "mlp.down_proj.weight",), "columns"),
    Weight("decoder.final_layernorm.weight", ("model.norm.weight",)),
    Weight("output_layer.weight", ("lm_head.weight",), "vocabulary"),
)

FAMILY = ModelFamily("llama", shape, WEIGHTS)
