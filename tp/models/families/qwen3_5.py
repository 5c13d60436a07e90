"""Qwen3.5 and 3.6, dense or with experts. Their layers mix linear and gated attention. tp trains the language model."""

from dataclasses import replace
from functools import partial

from tp.families import MLP, Experts, LayerSpec, LinearAttention, ModelFamily, ModelShape
from tp.models.families import llama, qwen3, qwen_vl

_ROPE = {"mrope_section": [11, 11, 10], "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_HARMLESS_KEYS = (*qwen_vl.HARMLESS_KEYS, "full_attention_interval", "mtp_*", "mamba_ssm_dtype", "attn_output_gate")
_PREFIX = "model.language_model."


def shape(config: llama.Config, *, experts: bool = False) -> ModelShape:
    """As it is published, with a vision tower."""
    return qwen_vl.with_tower(_decoder(qwen_vl.text_config(config), experts), _PREFIX)


def text_shape(config: llama.Config, *, experts: bool = False) -> ModelShape:
    """As ``AutoModelForCausalLM`` saves it. The tensors keep the names under which they were loaded."""
    return replace(_decoder(config, experts), other_prefixes=(_PREFIX,))


def _experts(text: llama.Config) -> Experts:
    hidden = text["hidden_size"]
    return Experts(
        name="mlp",
        hidden=hidden,
        count=text["num_experts"],
        active=text["num_experts_per_tok"],
        ffn=text["moe_intermediate_size"],
        renormalize=True,
        shared=MLP(name="mlp.shared_expert", hidden=hidden, ffn=text["shared_expert_intermediate_size"]),
        shared_gate=True,
        stacked=True,
        balancing_coefficient=text.get("router_aux_loss_coef", 0.001),
    )


def _decoder(text: llama.Config, experts: bool) -> ModelShape:
    mlp = _experts(text) if experts else llama.mlp(text)
    full = replace(qwen_vl.attention(text, _ROPE, interleaved=True), gated=True)
    full = qwen3.with_qk_norm(text, full, zero_centred=True)
    linear = LinearAttention(
        name="linear_attn",
        hidden=text["hidden_size"],
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        kernel=text["linear_conv_kernel_dim"],
        output_norm=llama.norm(text, "norm", text["linear_value_head_dim"]),
    )

    def layer(number: int) -> LayerSpec:
        attention = linear if _is_linear(text, number) else full
        return llama.layer(text, attention, mlp, zero_centred=True)

    model = llama.decoder(text, [layer(number) for number in range(llama.layer_count(text))], zero_centred=True)
    architecture = "Qwen3_5MoeForCausalLM" if experts else "Qwen3_5ForCausalLM"
    return replace(model, language_model=architecture, unused_tensors=("mtp.*",))  # which drafts tokens for a server


def _is_linear(text: llama.Config, number: int) -> bool:
    if kinds := text.get("layer_types"):
        return bool(kinds[number] == "linear_attention")
    return bool((number + 1) % text["full_attention_interval"])


FAMILIES = [
    ModelFamily("qwen3_5", shape, _HARMLESS_KEYS),
    ModelFamily("qwen3_5_text", text_shape, _HARMLESS_KEYS),
    ModelFamily("qwen3_5_moe", partial(shape, experts=True), (*_HARMLESS_KEYS, "intermediate_size")),
    ModelFamily("qwen3_5_moe_text", partial(text_shape, experts=True), (*_HARMLESS_KEYS, "intermediate_size")),
]
