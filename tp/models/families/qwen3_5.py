"""Qwen3.5, whose layers mix linear and gated full attention. tp trains its language model."""

from dataclasses import replace

from tp.families import LayerSpec, LinearAttention, ModelFamily, ModelShape
from tp.models.families import llama, qwen3, qwen_vl


def shape(config: llama.Config) -> ModelShape:
    text = qwen_vl.text_config(config)
    full = replace(qwen_vl.attention(text, [11, 11, 10], interleaved=True), gated=True)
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
        return llama.layer(text, attention, llama.mlp(text), zero_centred=True)

    model = llama.decoder(text, [layer(number) for number in range(llama.layer_count(text))], zero_centred=True)
    return replace(model, vision="qwen", prefix="model.language_model.", language_model="Qwen3_5ForCausalLM")


def _is_linear(text: llama.Config, number: int) -> bool:
    if kinds := text.get("layer_types"):
        return bool(kinds[number] == "linear_attention")
    return bool((number + 1) % text["full_attention_interval"])


FAMILY = ModelFamily("qwen3_5", shape)
