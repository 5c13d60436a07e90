"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in every layer or in some."""

from tp.families import Experts, LayerSpec, ModelFamily, ModelShape
from tp.models.families import llama, qwen2, qwen3

# The last is read only where a layer is dense.
_HARMLESS_KEYS = (*qwen2.HARMLESS_KEYS, "num_experts", "intermediate_size")


def shape(config: llama.Config) -> ModelShape:
    attention = qwen3.with_qk_norm(config, llama.attention(config))
    experts = Experts(
        name="mlp",
        hidden=config["hidden_size"],
        count=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        ffn=config["moe_intermediate_size"],
        renormalize=config.get("norm_topk_prob", False),
        balancing_coefficient=config.get("router_aux_loss_coef", 0.001),
    )
    dense_layers = config.get("mlp_only_layers") or ()
    period = config.get("decoder_sparse_step", 1)

    def layer(number: int) -> LayerSpec:
        is_dense = number in dense_layers or (number + 1) % period != 0
        return llama.layer(config, attention, llama.mlp(config) if is_dense else experts)

    return llama.decoder(config, [layer(number) for number in range(llama.layer_count(config))])


FAMILY = ModelFamily("qwen3_moe", shape, _HARMLESS_KEYS)
