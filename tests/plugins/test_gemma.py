"""Gemma 3, a family from a plugin with a block of its own, against transformers and vLLM."""

import ast
import json
from functools import cache
from pathlib import Path

import pytest
import torch

import tp as api
from tests.fixtures.models import load_model
from tests.support.jobs import grpo_config, run_method
from tests.support.parity import batches, by_tp, by_transformers
from tests.trainer.test_checkpoints import exported, save_at, tensors
from tp import families
from tp.models.shapes import read_shape
from tp.plan.parameters import ParameterCount

SOURCES = sorted((Path(__file__).parents[2] / "plugins/tp-gemma/tp_gemma").glob("*.py"))


@pytest.fixture(scope="module")
def gemma(tiny_models):
    return tiny_models("gemma3_text")


@cache
def expected(folder):
    return by_transformers(folder, batches())


def test_it_imports_only_public_names():
    nodes = [node for file in SOURCES for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tp"]
    assert {node.module for node in imports} == {"tp.families"}
    assert {name.name for node in imports for name in node.names} <= set(families.__all__)
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "tp"}
    assert used <= set(api.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2, {"tp": 2}),
        (2, {"pp": 2}),
        (4, {"tp": 2, "pp": 2, "megatron": {"sequence_parallel": True, "activation_checkpointing": True}}),
    ],
)
def test_it_matches_transformers(ranks, gemma, count, settings):
    figures = ranks(count, by_tp, gemma, batches(), **settings)[0]
    assert figures == pytest.approx(expected(gemma), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_vllm_samples_what_the_trainer_computes_far_past_the_window(ranks, gemma, tmp_path, lora):
    policy = {"generation": {"max_new_tokens": 40}, "max_total_sequence_length": 96, "lora_cfg": {"enabled": lora}}
    config = grpo_config(tmp_path, gemma, policy=policy)
    logged = ranks(1, run_method, "grpo", tmp_path / "run", config)[0]
    assert logged[1]["train/response_length"] > 22
    assert logged[3]["train/grad_norm"] > 0
    assert max(metrics["train/logprob_gap"] for metrics in logged.values()) < 1e-4


@pytest.mark.slow
def test_it_is_counted_and_exported_exactly(ranks, gemma, tmp_path):
    assert ParameterCount(read_shape(gemma)).parameters == load_model(gemma).num_parameters()
    ranks(2, save_at, gemma, tmp_path, [{"tp": 2}])
    torch.testing.assert_close(tensors(exported(gemma, tmp_path, 0, tmp_path / "out")), tensors(gemma), atol=0, rtol=0)


@pytest.mark.slow
def test_the_plan_holds_at_full_width(experiment, lab, tp):
    config = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 6}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024}
    (folder := lab.root / "gemma").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    experiment()
    length = "policy.max_total_sequence_length=16384"
    result = tp("plan", "x", "--profile", "h200:2", "--model", folder, "-s", length, "--verify", "--json")
    found = result.json()["verified"]
    assert 0.9 * found["planned_gib"] <= found["peak_gib"] <= found["planned_gib"]
