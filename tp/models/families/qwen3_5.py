"""Qwen3.5, whose layers mix linear and gated full attention. tp trains its language model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tp.extend.family import DeltaNetShape, HFTensor, ModelFamily, ModelShape, Weight
from tp.models.families import llama, qwen_vl


def shape(config: Mapping[str, Any]) -> ModelShape:
    text = config["text_config"]
    delta_net = DeltaNetShape(
        layers=frozenset(i for i, kind in enumerate(text["layer_types"]) if kind == "linear_attention"),
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        kernel=text["linear_conv_kernel_dim"],
    )
    return replace(
        qwen_vl.language_model(config, [11, 11, 10], interleaved=True),
        prefix="model.language_model.",
        language_model="Qwen3_5ForCausalLM",
        qk_norm=True,
        gated_attention=True,
        zero_centred_norms=True,
        delta_net=delta_net,
    )


def linear_attention(model: ModelShape) -> Iterator[Weight]:
    net = model.delta_net
    assert net is not None
    values = net.value_heads * net.value_dim
    qkv = (net.key_heads * net.key_dim, net.key_heads * net.key_dim, values)
    inputs = (
        HFTensor("linear_attn.in_proj_qkv.weight", (sum(qkv), model.hidden), qkv),
        HFTensor("linear_attn.in_proj_z.weight", (values, model.hidden)),
        *(HFTensor(f"linear_attn.in_proj_{part}.weight", (net.value_heads, model.hidden)) for part in "ba"),
    )
    yield Weight("self_attention.in_proj.weight", inputs, "rows")
    yield Weight(
        "self_attention.conv", (HFTensor("linear_attn.conv1d.weight", (sum(qkv), 1, net.kernel), qkv),), "rows"
    )
    for name in ("A_log", "dt_bias"):
        yield Weight(f"self_attention.{name}", (HFTensor(f"linear_attn.{name}", (net.value_heads,)),), "rows")
    yield Weight("self_attention.out_norm.weight", (HFTensor("linear_attn.norm.weight", (net.value_dim,)),))
    output = HFTensor("linear_attn.out_proj.weight", (model.hidden, values))
    yield Weight("self_attention.out_proj.weight", (output,), "columns")


FAMILY = ModelFamily("qwen3_5", shape, partial(llama.weights, recurrent=linear_attention))
