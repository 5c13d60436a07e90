"""The code that only a GPU takes, run on the CPU: FlexAttention, the compiled functions, and fla's kernels."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.parity import batches, by_tp, by_transformers

pytestmark = pytest.mark.slow


def compile_with(backend):
    from tp.device import fusion, world

    os.environ.pop("TORCH_COMPILE_DISABLE", None)
    world.start("cpu")
    torch._dynamo.config.disable = False
    fusion.compiles = lambda device: True
    plain = torch.compile
    torch.compile = partial(plain, backend=backend)


def as_on_a_gpu(folder, steps, **settings):
    """Inductor has no backward pass of FlexAttention for a CPU, so the traced graphs run as they are."""
    from torch.nn.attention import flex_attention

    from tp.device import attention, fusion, world
    from tp.trainer import packing

    compile_with("aot_eager_decomp_partition")
    world.start = torch.device
    flex_attention._validate_device = lambda *_: None
    kernel = fusion.compiled(flex_attention.flex_attention)
    attention.granularity = lambda device: 128
    packing.attention_over = lambda trees, device, *rest: attention.block_sparse(trees, device, kernel, *rest)
    return by_tp(folder, steps, **settings), fusion.compiled.cache_info().currsize


@pytest.mark.parametrize(
    ("family", "count", "settings", "functions"),
    [
        ("qwen3", 1, {}, 6),
        ("qwen3_moe", 2, {"ep": 2}, 9),
        ("qwen3_5", 1, {}, 11),
        ("gpt_oss", 2, {"cp": 2}, 9),
        ("deepseek_v3", 1, {}, 9),
    ],
)
def test_training_through_the_block_mask_and_the_compiled_functions(
    ranks, tiny_models, family, count, settings, functions
):
    found, compiled = ranks(count, as_on_a_gpu, tiny_models(family), batches(2), budget=256, **settings)[0]
    assert found == pytest.approx(by_transformers(tiny_models(family), batches(2)), rel=1e-4)
    assert compiled == functions


def generated_and_plain():
    from tp.trainer import context, convolution, experts, gating, logprobs, norms, router

    compile_with("inductor")
    row, wide = torch.rand(6), torch.randn(6, 16).bfloat16()
    taps, places = torch.randn(16, 4).bfloat16(), torch.randint(-1, 6, (4, 6))
    logits, shares, chosen = torch.randn(6, 8), torch.rand(6, 2), torch.rand(6, 8).topk(2).indices
    calls = [
        (gating._gated, wide, "silu"),
        (gating._gated_gradient, wide, wide[..., :8], "silu"),
        (gating._gated_gradient, wide, wide[..., :8], "gelu_tanh"),
        (gating._clamped, wide, row, 1.702, 1.0),
        (gating._clamped_gradients, wide, row, wide[..., :8], 1.702, 1.0),
        (norms._scaled, wide[:, None], row[:, None, None], wide[:1]),
        (norms._scaled_gradients, wide[:, None], row[:, None, None], wide[:1], wide[:, None].flip(0)),
        (context._rotated, wide, wide[..., :4], wide[..., 4:8]),
        (logprobs._moments, wide.float(), row, 0.7),
        (logprobs._gradient, wide.float(), row, row, 0.7, torch.bfloat16),
        (logprobs._with_entropy, wide.float(), row, row, row, 0.7, torch.bfloat16),
        (convolution._activated, wide, taps, places),
        (convolution._activated_gradients, wide, taps, places, wide),
        (convolution._transposed, wide, taps, places),
        (norms._normalised, wide, wide[0], None, True, 1e-6),
        (norms._normalised, wide, wide[0], wide.flip(0), False, 1e-6),
        (norms._normalised_gradients, wide, wide[0], None, True, 1e-6, wide.flip(1)),
        (norms._normalised_gradients, wide, wide[0], wide.flip(0), False, 1e-6, wide.flip(1)),
        (router._shares, logits, chosen, True),
        (router._shares, logits, chosen, False),
        (router._shares_gradient, shares, chosen, None, shares.flip(0), 8),
        (router._shares_gradient, shares, chosen, logits, shares.flip(0), 8),
        (experts._added, wide, torch.randperm(6).view(3, 2)),
        (gating._weighted, wide, row, "silu"),
        (gating._weighted_gradients, wide, row, wide[..., :8], "silu"),
    ]
    for function, *arguments in calls:
        # The generated kernel rounds to bfloat16 once, and the plain function after each operation.
        torch.testing.assert_close(function(*arguments), function.__wrapped__(*arguments), rtol=0.02, atol=0.02)


def test_inductor_generates_each_fused_function(ranks):
    ranks(1, generated_and_plain)


def variants_in_another_thread():
    from tp.device.fusion import compiled

    compile_with("eager")
    function = compiled(lambda tensor: tensor + 1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(setattr, torch._dynamo.config, "disable", False)
        return len(list(thread.map(lambda dims: function(torch.zeros([2] * dims)), range(12))))


def test_the_backward_passs_thread_may_compile_more_than_eight_variants(ranks):
    assert ranks(1, variants_in_another_thread) == [12]


@pytest.fixture(scope="module")
def interpreted_rows():
    command, environment = [sys.executable, "-m", "tests.support.interpreter"], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(params=["plain", "shared"])
def interpreted(request, interpreted_rows):
    return interpreted_rows[request.param]


def test_flas_kernels_give_transformers_output_and_gradients(interpreted):
    assert len(interpreted["errors"]) == 6
    assert max(interpreted["errors"]) < 1e-5


def test_the_stand_in_keeps_what_fla_keeps(interpreted):
    assert interpreted["kept_by_stand_in"] == pytest.approx(interpreted["kept_by_fla"], rel=0.01)
