"""Llama 2 and 3, and models of their build such as SmolLM2. Other dense families start from this one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tp.errors import InputError
from tp.extend.family import HFTensor, ModelFamily, ModelShape, Weight

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_Part = Callable[[ModelShape], Iterable[Weight]]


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


def attention(model: ModelShape) -> Iterator[Weight]:
    width = model.heads * model.head_dim
    rows = {"q": width * (1 + model.gated_attention), **dict.fromkeys("kv", model.kv_heads * model.head_dim)}
    matrices = tuple(HFTensor(f"self_attn.{part}_proj.weight", (n, model.hidden)) for part, n in rows.items())
    yield Weight("self_attention.linear_qkv.weight", matrices, "qkv")
    if model.qkv_bias:
        biases = tuple(HFTensor(f"self_attn.{part}_proj.bias", (n,)) for part, n in rows.items())
        yield Weight("self_attention.linear_qkv.bias", biases, "qkv")
    for part in "qk" if model.qk_norm else "":
        norm = HFTensor(f"self_attn.{part}_norm.weight", (model.head_dim,))
        yield Weight(f"self_attention.{part}_norm.weight", (norm,))
    output = HFTensor("self_attn.o_proj.weight", (model.hidden, width))
    yield Weight("self_attention.linear_proj.weight", (output,), "columns")


def feed_forward(model: ModelShape) -> Iterator[Weight]:
    inner = tuple(HFTensor(f"mlp.{part}_proj.weight", (model.ffn, model.hidden)) for part in ("gate", "up"))
    yield Weight("mlp.linear_fc1.weight", inner, "rows")
    yield Weight("mlp.linear_fc2.weight", (HFTensor("mlp.down_proj.weight", (model.hidden, model.ffn)),), "columns")


def weights(model: ModelShape, mlp: _Part = feed_forward, recurrent: _Part = attention) -> Iterator[Weight]:
    """The whole map. The parts of a layer name their sources from inside that layer."""
    embedding = HFTensor(f"{model.prefix}embed_tokens.weight", (model.vocab, model.hidden))
    yield Weight("embedding.word_embeddings.weight", (embedding,), "vocabulary")
    for layer in range(model.layers):
        for weight in (
            Weight("input_layernorm.weight", (HFTensor("input_layernorm.weight", (model.hidden,)),)),
            *(recurrent if model.is_recurrent(layer) else attention)(model),
            Weight("pre_mlp_layernorm.weight", (HFTensor("post_attention_layernorm.weight", (model.hidden,)),)),
            *mlp(model),
        ):
            sources = tuple(replace(one, name=f"{model.prefix}layers.{layer}.{one.name}") for one in weight.sources)
            yield replace(weight, sources=sources, layer=layer)
    yield Weight("decoder.final_layernorm.weight", (HFTensor(f"{model.prefix}norm.weight", (model.hidden,)),))
    if not model.tied:
        yield Weight("output_layer.weight", (replace(embedding, name="lm_head.weight"),), "vocabulary")


FAMILY = ModelFamily("llama", shape, weights)
