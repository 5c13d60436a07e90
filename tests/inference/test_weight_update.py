"""After an update, vLLM's experts are the trainer's bit for bit."""

import logging
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.support.jobs import grpo_config
from tests.support.pool import run_with_pool
from tp.models.shapes import shipped_shape
from tp.models.shards import weight_map
from tp.models.stacks import stack_of
from tp.runs.metrics import read_metrics

LAYERS, EXPERTS = 4, 4


def expert_weights():
    return [weight for weight in weight_map(shipped_shape("Qwen/Qwen3-30B-A3B")) if weight.split == "experts"]


def test_a_layers_experts_make_two_stacks():
    assert [(stack.name, stack.shape) for stack in map(stack_of, expert_weights()[:2])] == [
        ("model.layers.0.mlp.experts.gate_up_proj", (128, 2 * 768, 2048)),
        ("model.layers.0.mlp.experts.down_proj", (128, 2048, 768)),
    ]


def test_experts_in_another_order_make_no_stack():
    weight = expert_weights()[0]
    assert stack_of(replace(weight, sources=weight.sources[::2] + weight.sources[1::2])) is None


def start(folder, vllm_tp=1, **policy):
    from tp.device import world
    from tp.device.colocation import Colocation
    from tp.inference.config import GenerationConfig
    from tp.inference.engine import Engine, EngineSetup
    from tp.models.shapes import read_shape
    from tp.trainer.config import PolicyConfig
    from tp.trainer.stored import Safetensors
    from tp.trainer.trainer import Setup, Trainer

    policy = PolicyConfig.model_validate({"model_name": str(folder), "optimizer": {"kwargs": {"lr": 1e-2}}, **policy})
    both = {"shape": read_shape(folder), "device": world.start("cpu")}
    setup = EngineSetup(
        model=folder,
        tokenizer=None,
        generation=GenerationConfig.model_validate({"vllm_cfg": {"tensor_parallel_size": vllm_tp}}),
        length=32,
        dtype=world.precision(policy.precision, both["device"]),
        adapter=policy.lora_cfg.adapter(both["shape"]),
        **both,
    )
    colocation = Colocation()
    engine = Engine(setup, colocation)
    return engine, Trainer(Setup(policy=policy, weights=Safetensors(folder), colocation=colocation, **both))


def held(engine):
    """By layer, vLLM's two parameters."""
    (named,) = engine.core.apply_model(lambda model: {name: one.clone() for name, one in model.named_parameters()})
    prefix = "model.layers.{}.mlp.experts.routed_experts.{}_weight"
    return [[named[prefix.format(layer, name)] for name in ("w13", "w2")] for layer in range(LAYERS)]


def expected(tensors, rank=0, ranks=1):
    """The same from Hugging Face's tensors, for one of an engine's ranks."""
    import torch

    def stacked(layer, name, axis):
        each = [tensors[f"model.layers.{layer}.mlp.experts.{number}.{name}_proj.weight"] for number in range(EXPERTS)]
        return torch.stack([one.chunk(ranks, axis)[rank] for one in each])

    return [
        [torch.cat([stacked(layer, "gate", 0), stacked(layer, "up", 0)], 1), stacked(layer, "down", 1)]
        for layer in range(LAYERS)
    ]


def assert_same(found, wanted):
    import torch

    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def update_twice(folder, vllm_tp, policy):
    """Returns how often the second update called the experts' loader. vLLM sleeps in between."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from tests.support.parity import WEIGHTED, batches
    from tp.device import world

    engine, trainer = start(folder, vllm_tp, **policy)
    engine.ready(trainer)
    before = held(engine)
    trainer.step(batches()[0], WEIGHTED)
    real = RoutedExperts._load_model_weight_or_group_weight_scale
    with patch.object(RoutedExperts, real.__name__, autospec=True, side_effect=real) as loader:
        engine.ready(trainer)
    after = held(engine)
    assert not any(old.equal(new) for pair in zip(before, after, strict=True) for old, new in zip(*pair, strict=True))
    assert_same(after, expected(dict(trainer.weights()), world.rank() % vllm_tp, vllm_tp))
    return loader.call_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "vllm_tp", "policy"),
    [
        (1, 1, {"precision": "bfloat16"}),
        (2, 2, {"megatron_cfg": {"expert_model_parallel_size": 2}}),
        (4, 2, {"megatron_cfg": {"expert_model_parallel_size": 2, "pipeline_model_parallel_size": 2}}),
    ],
)
def test_an_update_brings_the_trainers_experts_in_three_loads_a_layer(ranks, tiny_models, count, vllm_tp, policy):
    calls = ranks(count, update_twice, tiny_models("qwen3_moe"), vllm_tp, policy)
    assert calls == [2 * 3 * LAYERS] * count  # vLLM tries each load on the meta device first


def stored_experts(folder):
    from tp.trainer.stored import Safetensors

    stored = Safetensors(folder)
    return expected({name: stored.read(name) for name in stored.shapes()})


def under_an_adapter(folder):
    engine, trainer = start(folder, lora_cfg={"enabled": True})
    engine.ready(trainer)
    return held(engine)


def from_files(folder):
    from tp.models.shapes import read_shape
    from tp.results.weights import FrozenPolicy
    from tp.trainer.stored import Safetensors

    engine, _ = start(folder)
    engine.ready(FrozenPolicy(Safetensors(folder), read_shape(folder), updates=0))
    return held(engine)


def where_no_layer_takes_a_stack(folder):
    engine, trainer = start(folder)
    with patch("tp.inference.weight_update._takes_whole", return_value=False):
        engine.ready(trainer)
    return held(engine)


def in_flashinfers_layout(folder):
    """Its CUTLASS kernel, which vLLM may choose on a Blackwell GPU, wants the up projection first."""
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    def choose(model):
        for layer in model.model.layers:
            layer.mlp.experts.routed_experts.quant_method.unquantized_backend = UnquantizedMoeBackend.FLASHINFER_CUTLASS

    engine, trainer = start(folder)
    engine.core.apply_model(choose)
    engine.ready(trainer)
    return [[up_gate.roll(up_gate.shape[1] // 2, 1), down] for up_gate, down in held(engine)]


def compared(way, folder):
    assert_same(way(folder), stored_experts(folder))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("way", [under_an_adapter, from_files, where_no_layer_takes_a_stack, in_flashinfers_layout])
def test_the_experts_also_arrive(ranks, tiny_models, way):
    assert ranks(1, compared, way, tiny_models("qwen3_moe")) == [True]


def reported_missing(folder, withheld):
    from types import SimpleNamespace

    engine, trainer = start(folder)
    records = []
    log = logging.getLogger("vllm.model_executor.model_loader.reload.inplace")
    log.setLevel(logging.WARNING)
    log.callHandlers = records.append
    for number, name in enumerate(withheld):
        given = [pair for pair in trainer.weights(base=True) if pair[0] != name]
        engine.ready(SimpleNamespace(updates=number, weights=lambda base, given=given: iter(given)))
    return [record.args[0] for record in records]


@pytest.mark.slow
def test_vllm_warns_only_of_the_weights_that_did_not_come(ranks, tiny_models):
    withheld = [None, "model.layers.1.mlp.experts.down_proj"]
    (reported,) = ranks(1, reported_missing, tiny_models("qwen3_moe"), withheld)
    assert reported == [{"model.layers.1.mlp.experts.routed_experts.w2_weight"}]


def with_small_buckets(folder, config):
    from tp.device import weight_sync

    weight_sync.BUCKET = 100_000  # less than either stack
    run_with_pool(1, "grpo", folder, config)


@pytest.mark.slow
def test_a_pool_samples_from_the_trainers_experts(ranks, tiny_models, tmp_path):
    config = grpo_config(tmp_path, tiny_models("qwen3_moe"), grpo={"max_num_steps": 2})
    ranks(2, with_small_buckets, tmp_path / "run", config)
    assert [row["train/logprob_gap"] < 1e-4 for row in read_metrics(tmp_path / "run")] == [True, True]
