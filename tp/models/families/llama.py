"""Llama 2 and 3, and models of their build such as SmolLM2. Other families start from this one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tp.errors import InputError
from tp.families import MLP, Attention, Block, LayerSpec, ModelFamily, ModelShape, Norm, Rotary

Config = Mapping[str, Any]
HARMLESS_KEYS = ("pretraining_tp", "is_llama_config")
SLIDING, FULL = "sliding_attention", "full_attention"
_MOST_LAYERS = 10_000


def shape(config: Config) -> ModelShape:
    return uniform(config, attention(config))


def uniform(config: Config, self_attention: Block) -> ModelShape:
    """A model whose layers are all alike."""
    return decoder(config, [layer(config, self_attention, mlp(config))] * layer_count(config))


def decoder(config: Config, layers: Sequence[LayerSpec], *, zero_centred: bool = False) -> ModelShape:
    """It refuses what the config asks for and the layers do not have."""
    attentions = [spec.self_attention for spec in layers if isinstance(spec.self_attention, Attention)]
    has_bias = any(block.qkv_bias for block in attentions)
    for key in ("mlp_bias", "use_sliding_window", *(() if has_bias else ("attention_bias",))):
        if config.get(key):
            raise InputError(f"the model sets {key}, which tp does not support; choose a variant without it")
    if SLIDING in (config.get("layer_types") or ()) and not any(block.window for block in attentions):
        raise InputError("the model has sliding_attention in layer_types, which tp does not support in this family")
    if config.get("hidden_act", "silu") != "silu":
        raise InputError(f"the model's hidden_act is {config['hidden_act']}, and tp supports only silu")
    return ModelShape(
        family=config["model_type"],
        layer_specs=tuple(layers),
        final_norm=norm(config, "norm", zero_centred=zero_centred),
        hidden=config["hidden_size"],
        vocab=config["vocab_size"],
        tied=config.get("tie_word_embeddings", False),
        max_positions=config["max_position_embeddings"],
        unused_tensors=("*.rotary_emb.inv_freq",),  # older releases of transformers saved this table
        warnings=tuple(_warnings(config)),
    )


def _warnings(config: Config) -> Iterator[str]:
    if config.get("output_router_logits"):
        yield "it sets output_router_logits, and tp adds a balancing loss only with sft.load_balancing_loss.enabled"
    if config.get("attention_dropout"):
        yield "it sets attention_dropout, and tp trains without dropout"
    scaling = config.get("rope_scaling") or {}
    replaced = (config.get("rope_parameters") or {}).get("rope_theta")
    if scaling and replaced and replaced != scaling.get("rope_theta", config.get("rope_theta")):
        yield (
            f"its rope_scaling replaces rope_parameters, as in transformers, and the rope_theta of {replaced:g} is "
            "lost with it; move the scaling into rope_parameters"
        )


def layer_count(config: Config) -> int:
    count: int = config["num_hidden_layers"]
    if count > _MOST_LAYERS:
        raise ValueError(f"num_hidden_layers is {count}")
    return count


def layer_types(config: Config, period: int) -> list[str]:
    """Where the config names none, every ``period``-th layer sees all tokens, and the others have a window."""
    numbers = range(layer_count(config))
    if kinds := config.get("layer_types"):
        if unknown := set(kinds) - {SLIDING, FULL}:
            raise InputError(f"the model has {min(unknown)} in layer_types, which tp does not support in this family")
        return [kinds[number] for number in numbers]
    return [SLIDING if (number + 1) % period else FULL for number in numbers]


def layer(config: Config, self_attention: Block, mlp: Block, *, zero_centred: bool = False) -> LayerSpec:
    return LayerSpec(
        input_layernorm=norm(config, "input_layernorm", zero_centred=zero_centred),
        self_attention=self_attention,
        pre_mlp_layernorm=norm(config, "post_attention_layernorm", zero_centred=zero_centred),
        mlp=mlp,
    )


def norm(config: Config, name: str, size: int | None = None, *, zero_centred: bool = False) -> Norm:
    eps = config.get("rms_norm_eps", 1e-6)
    return Norm(name=name, hidden=size or config["hidden_size"], eps=eps, zero_centred=zero_centred)


def rope_parameters(config: Config, default_theta: float = 10000.0) -> dict[str, Any]:
    """As transformers reads them: ``rope_scaling`` takes the place of ``rope_parameters``, and does not add to it."""
    rope = {"rope_theta": config.get("rope_theta", default_theta)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if share := config.get("partial_rotary_factor"):
        rope.setdefault("partial_rotary_factor", share)
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    return rope


def attention(config: Config, rope: dict[str, Any] | None = None) -> Attention:
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    if rope is None:
        rope = rope_parameters(config)
        if rope.get("partial_rotary_factor", 1) != 1:
            raise InputError(
                "the model sets partial_rotary_factor, which this family has not in transformers; remove it"
            )
    return Attention(
        name="self_attn",
        hidden=config["hidden_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        rotary=Rotary(head_dim=head_dim, max_positions=config["max_position_embeddings"], parameters=rope),
    )


def mlp(config: Config) -> MLP:
    return MLP(name="mlp", hidden=config["hidden_size"], ffn=config["intermediate_size"])


FAMILY = ModelFamily("llama", shape, HARMLESS_KEYS)
