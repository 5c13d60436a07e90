"""DeepSeek-V3's architecture, which Moonlight, Kimi K2 and GLM-4.7-Flash have too."""

from dataclasses import replace
from math import log

from tp.errors import InputError
from tp.families import MLP, Attention, ModelFamily, ModelShape, Rotary, with_defaults
from tp.models.families import llama
from tp.models.families.deepseek_v3.blocks import LatentAttention, SigmoidExperts

HARMLESS_KEYS = ("auto_map", "ep_size", "pretraining_tp", "seq_aux", "num_nextn_predict_layers", "num_mtp_layers")
_DERIVED_KEYS = ("head_dim", "qk_head_dim", "first_k_dense_replace")
"""transformers writes them into config.json, and does not read them."""
_ONLY = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""transformers computes these whatever the config says. vLLM follows the config."""
_DEFAULTS = {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_LITE_DEFAULTS = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5}
_BALANCING = 1e-4
"""The sequence-wise loss's weight in the reports on DeepSeek-V3 and GLM-4.5."""
_MOST_DRAFT_LAYERS = 8


def shape(given: llama.Config) -> ModelShape:
    config = with_defaults(given, _DEFAULTS)
    return _with_latent_attention(config, first_dense(config))


def lite_shape(given: llama.Config) -> ModelShape:
    """GLM-4.7-Flash."""
    config = with_defaults(given, _LITE_DEFAULTS)
    count = llama.layer_count(config)
    kinds = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (count - 1)
    return _with_latent_attention(config, [kinds[number] != "sparse" for number in range(count)])


def first_dense(config: llama.Config) -> list[bool]:
    return [number < config["first_k_dense_replace"] for number in range(llama.layer_count(config))]


def decoder(config: llama.Config, attention: Attention, is_dense: list[bool]) -> ModelShape:
    for key, only in _ONLY.items():
        if config.get(key, only) != only:
            raise InputError(f"the model's {key} is {config[key]}, and tp supports only {only}")
    mlps = {True: llama.mlp(config), False: _experts(config)}
    model = llama.decoder(config, [llama.layer(config, attention, mlps[dense]) for dense in is_dense])
    # The layers for multi-token prediction follow the others. They draft tokens for a server.
    drafting = min(config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)), _MOST_DRAFT_LAYERS)
    drafts = [f"model.layers.{model.layers + number}.*" for number in range(drafting)]
    leading = [*is_dense, False].index(False)
    return replace(
        model,
        unused_tensors=(*model.unused_tensors, *drafts),
        sampling_config={**_ONLY, "first_k_dense_replace": leading},
        sampling_fault="vLLM would make only its first layers dense" if any(is_dense[leading:]) else None,
    )


def _experts(config: llama.Config) -> SigmoidExperts:
    hidden = config["hidden_size"]
    ffn = config["moe_intermediate_size"]
    return SigmoidExperts(
        name="mlp",
        hidden=hidden,
        count=config["n_routed_experts"],
        active=config["num_experts_per_tok"],
        ffn=ffn,
        renormalize=config.get("norm_topk_prob", True),
        shared=MLP(name="mlp.shared_experts", hidden=hidden, ffn=ffn * config.get("n_shared_experts", 1)),
        balancing_coefficient=config.get("aux_loss_alpha", _BALANCING),
        groups=config["n_group"],
        active_groups=config["topk_group"],
        scale=config["routed_scaling_factor"],
    )


def _with_latent_attention(config: llama.Config, is_dense: list[bool]) -> ModelShape:
    heads = config["num_attention_heads"]
    if (config.get("num_key_value_heads") or heads) != heads:
        raise ValueError("num_key_value_heads differs from num_attention_heads")
    rope = llama.rope_parameters(config)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError("the model sets partial_rotary_factor, which latent attention has not; remove it")
    rotated = config["qk_rope_head_dim"]
    head_dim = config["qk_nope_head_dim"] + rotated
    attention = LatentAttention(
        name="self_attn",
        hidden=config["hidden_size"],
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        rotary=Rotary(head_dim=rotated, max_positions=config["max_position_embeddings"], parameters=rope),
        scale=head_dim**-0.5 * _magnitude(rope) ** 2,
        query_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        value_dim=config["v_head_dim"],
        interleaved=config.get("rope_interleave", True),
    )
    model = decoder(config, attention, is_dense)
    if attention.interleaved:
        return model
    return replace(model, sampling_fault="its rope_interleave is false, and vLLM would interleave")


def _magnitude(rope: llama.Config) -> float:
    """YaRN's factor on whole queries and keys."""
    if rope["rope_type"] == "default" or rope["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * (rope.get("mscale_all_dim") or 0) * log(rope["factor"]))


FAMILIES = [
    ModelFamily("deepseek_v3", shape, (*HARMLESS_KEYS, *_DERIVED_KEYS)),
    ModelFamily("glm4_moe_lite", lite_shape, (*HARMLESS_KEYS, *_DERIVED_KEYS)),
]
