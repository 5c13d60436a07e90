"""The trainer on one real GPU. It needs torch, megatron-core and transformers, and no vLLM."""

import pytest
import torch

from tests.fixtures.models import EVERY_FAMILY, save_model
from tests.support.gpu import DEVICE, MARKS, ONLY_ON_GPU, require_kernels
from tests.support.gradients import tps_gradients
from tests.support.memory import RESIDENT, compare
from tests.support.parity import batches, by_tp, by_transformers, figures, start_trainer
from tp.trainer.batch import Sample

pytestmark = MARKS
RECOMPUTED = ("qwen3", "qwen3_moe", "qwen3_5", "gpt_oss", "deepseek_v3")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_float32_matches_transformers(ranks, tiny_models, family):
    (found,) = ranks(1, by_tp, tiny_models(family), batches(), device=DEVICE, precision="float32")
    assert found == pytest.approx(by_transformers(tiny_models(family), batches()), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "recompute"), [*((family, False) for family in EVERY_FAMILY), *((family, True) for family in RECOMPUTED)]
)
def test_bfloat16_matches_transformers(ranks, tiny_models, family, recompute):
    require_kernels(family)
    options = {"activation_checkpointing": recompute}
    (found,) = ranks(1, by_tp, tiny_models(family), batches(), device=DEVICE, precision="bfloat16", megatron=options)
    expected = by_transformers(tiny_models(family), batches())
    assert found[0::2] == pytest.approx(expected[0::2], rel=1e-2)
    assert found[1::2] == pytest.approx(expected[1::2], rel=5e-2)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt_oss", {"head_dim": 64, "sliding_window": 128}),
        ("deepseek_v3", {"qk_nope_head_dim": 128, "v_head_dim": 128}),
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512, "sliding_window": 200}),
    ],
)
def test_heads_of_the_published_sizes_over_several_blocks(ranks, tmp_path, family, sizes):
    folder = save_model(tmp_path, family, **sizes)
    ids = torch.randint(100, (3, 700), generator=torch.Generator().manual_seed(0)).tolist()
    steps = [[[Sample(ids[0][:300] + own[300:], [False] * 300 + [True] * 400, {"weight": 1.0}) for own in ids]]]
    ((loss, norm),) = ranks(1, by_tp, folder, steps, device=DEVICE, precision="bfloat16", budget=4096)
    expected_loss, expected_norm = by_transformers(folder, steps)
    assert loss == pytest.approx(expected_loss, rel=1e-2)
    assert norm == pytest.approx(expected_norm, rel=5e-2)


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_the_load_balancing_loss_is_the_cpus(ranks, tiny_models, family):
    step = (tiny_models(family), batches()[0])
    [(found, _)] = ranks(1, tps_gradients, *step, step={"load_balancing": 0.5}, device=DEVICE, precision="bfloat16")
    [(expected, _)] = ranks(1, tps_gradients, *step, step={"load_balancing": 0.5})
    assert found["experts/balancing_loss"] == pytest.approx(expected["experts/balancing_loss"], rel=2e-2)
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=5e-2)


def head_errors():
    """Of the top k's log-probs, and of the gradient of a loss on those and the entropy."""
    from tp.device import world
    from tp.trainer.logprobs import TopK, Vocabulary

    device = world.start(DEVICE)
    torch.manual_seed(0)
    hidden = torch.randn(40, 64, device=device).bfloat16().requires_grad_()
    weight = (torch.randn(1000, 64, device=device) / 4).bfloat16()
    vocabulary = Vocabulary(range(1000), torch.distributed.group.WORLD, 0.7, 16)
    ids, best = vocabulary.top_k(hidden.detach(), weight, TopK(8, 1000))
    logprobs, entropy = vocabulary.logprobs(hidden, weight, ids)
    [found] = torch.autograd.grad(logprobs.square().mean() + entropy.mean(), hidden)
    exact = (hidden.double() @ weight.double().T / 0.7).log_softmax(1)
    loss = exact.topk(8).values.square().mean() - (exact.exp() * exact).sum(1).mean()
    [expected] = torch.autograd.grad(loss, hidden)
    return float((best - exact.detach().topk(8).values).abs().max()), float((found - expected).norm() / expected.norm())


def test_the_top_k_and_the_entropys_gradient_in_bfloat16(ranks):
    [(of_logprobs, of_gradient)] = ranks(1, head_errors)
    assert of_logprobs < 1e-3
    assert of_gradient < 2e-2


def twice(folder):
    trainer = start_trainer(folder, DEVICE, precision="bfloat16", budget=4096)
    return [trainer.logprobs(batches(1, groups=12)[0]) for _ in range(2)]


def test_two_passes_through_experts_are_equal_bit_for_bit(ranks, tmp_path):
    ((first, second),) = ranks(1, twice, save_model(tmp_path, "qwen3_moe", num_experts=16, num_experts_per_tok=8))
    assert first == second


def largest_weight_gradients(counts):
    """Of each expert. The product before, in which all have tokens, leaves its values in the memory."""
    from tp.device import world
    from tp.device.kernels import grouped_weight_gradient

    device = world.start(DEVICE)
    inputs, upstream = torch.randn(2, sum(counts), 256, device=device).bfloat16()
    for own in ([sum(counts) // len(counts)] * len(counts), counts):
        ends = torch.tensor(own, device=device).cumsum(0, dtype=torch.int32)
        largest = grouped_weight_gradient(inputs, upstream, ends).abs().amax((1, 2)).tolist()
    return largest


def test_an_expert_with_no_tokens_gets_no_gradient(ranks):
    """On Blackwell, CUTLASS has left such an expert's accumulator as it found it (NVIDIA/cutlass#2674)."""
    counts = [0, 161, 0, 436, 3, 0]
    [largest] = ranks(1, largest_weight_gradients, counts)
    assert [value == 0 for value in largest] == [count == 0 for count in counts]


def released_and_restored(folder, checkpoint):
    from tp.device.colocation import Colocation

    first, second = batches(2)
    trainer = start_trainer(folder, "cuda", {"colocation": (colocation := Colocation()), "offload": True})
    figures(trainer, [first])
    write, state, held = trainer.stage(checkpoint, copy=True), trainer.state(), torch.cuda.memory_allocated()
    colocation.take(object(), lambda: None)
    freed = held - torch.cuda.memory_allocated()
    unbroken = figures(trainer, [second])
    write()
    trainer.restore(checkpoint, state)
    return freed / sum(tensor.numel() for _, tensor in trainer.weights()), unbroken, figures(trainer, [second])


@ONLY_ON_GPU
def test_memory_is_freed_for_the_sampler_and_a_checkpoint_restores(ranks, tiny_model, tmp_path):
    ((bytes_a_parameter, unbroken, restored),) = ranks(1, released_and_restored, tiny_model, tmp_path)
    assert bytes_a_parameter >= 16
    assert restored == pytest.approx(unbroken, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {}), ("llama", {"megatron": {"activation_checkpointing": True}}), ("qwen3_moe", {})],
)
@ONLY_ON_GPU
def test_the_gpu_holds_what_was_predicted(ranks, tiny_models, family, settings):
    (parts,) = ranks(1, compare, tiny_models(family), 1024, 32, budget=16384, device="cuda", **settings)
    for part, (predicted, measured) in parts.items():
        assert predicted == pytest.approx(measured, rel=0.02 if part in RESIDENT else 0.2), part
