"""Qwen3-MoE: Qwen3 with a mixture of experts in every layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tp.errors import InputError
from tp.extend.family import ExpertShape, HFTensor, ModelFamily, ModelShape, Weight
from tp.models.families import llama, qwen3


def shape(config: Mapping[str, Any]) -> ModelShape:
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise InputError("the model mixes dense and expert layers, which tp does not support; choose another variant")
    experts = ExpertShape(
        count=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        ffn=config["moe_intermediate_size"],
        renormalize=config.get("norm_topk_prob", False),
    )
    return replace(qwen3.FAMILY.shape(config), experts=experts)


def mixture(model: ModelShape) -> Iterator[Weight]:
    assert model.experts is not None
    count, ffn = model.experts.count, model.experts.ffn

    def stacked(parts: tuple[str, ...], *size: int) -> tuple[HFTensor, ...]:
        return tuple(HFTensor(f"mlp.experts.{i}.{part}_proj.weight", size) for i in range(count) for part in parts)

    yield Weight("mlp.router.weight", (HFTensor("mlp.gate.weight", (count, model.hidden)),))
    yield Weight("mlp.experts.fc1", stacked(("gate", "up"), ffn, model.hidden), "experts")
    yield Weight("mlp.experts.fc2", stacked(("down",), model.hidden, ffn), "experts")


FAMILY = ModelFamily("qwen3_moe", shape, partial(llama.weights, mlp=mixture))
