"""What vLLM's own code decides from tp's settings, when it is told that it runs on an H100."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures.models import save_model
from tp.models.shapes import shipped_shape
from tp.plan.memory import most_sequences
from tp.plan.workload import GIB

pytestmark = pytest.mark.slow


def on_hopper(folder, *flags, **env):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")} | env
    command = [sys.executable, "-m", "tests.support.hopper", str(folder), *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128)


@pytest.fixture(scope="module")
def with_tps_settings(hybrid):
    return on_hopper(hybrid, PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:512,expandable_segments:True")


@pytest.fixture(scope="module")
def with_vllms_defaults(hybrid):
    return on_hopper(hybrid, "--defaults")


def test_tps_settings_never_reach_flashinfer(with_tps_settings):
    assert with_tps_settings["reached"] == []


def test_vllms_defaults_still_do(with_vllms_defaults):
    ways = ["sampler", "all-reduce", "fused all-reduce", "linear attention", "autotuning"]
    assert with_vllms_defaults["reached"] == ways


def test_expandable_segments_turn_the_custom_all_reduce_off(with_tps_settings, with_vllms_defaults):
    assert (with_tps_settings["custom_all_reduce"], with_vllms_defaults["custom_all_reduce"]) == (False, True)


def test_the_head_is_float32(with_tps_settings, with_vllms_defaults):
    assert (with_tps_settings["head"], with_vllms_defaults["head"]) == ("torch.float32", "torch.bfloat16")


def test_vllm_is_told_how_many_sequences_a_hybrids_cache_holds(with_tps_settings, with_vllms_defaults):
    assert with_tps_settings["max_num_seqs"] < with_vllms_defaults["max_num_seqs"] == 1024


@pytest.mark.parametrize(("ranks", "share"), [(1, 0.46), (2, 0.35), (1, 0.92)])
def test_qwen3_5_asks_for_no_more_sequences_than_it_has_blocks(ranks, share):
    weights, state = 2 * 8.95e9 / ranks, (4 * 32 * 128 * 128 + 2 * 3 * 8192) / ranks
    blocks = (share * 80 * GIB - weights - 12 * GIB) // (8 * state)  # with 12 GiB for the rest; a block spans 8 layers
    assert 64 < most_sequences(shipped_shape("Qwen/Qwen3.5-9B"), ranks, share, 80 * GIB) <= blocks
