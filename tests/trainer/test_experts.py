"""The router's shares, and what runs while copies travel. test_parity.py has the gradients of whole models."""

from types import SimpleNamespace

import pytest
import torch

from tests.fixtures.models import save_model
from tests.support.parity import WEIGHTED, batches, by_tp, by_transformers, mine, start_trainer

pytestmark = pytest.mark.slow


def test_shares_that_are_not_renormalised_give_transformers_gradient(ranks, tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", norm_topk_prob=False)
    figures, _ = ranks(2, by_tp, folder, batches(), ep=2)
    assert figures == pytest.approx(by_transformers(folder, batches()), rel=1e-4)


def order_of_work(folder):
    import torch.distributed as dist

    from tp.trainer import local_experts

    trainer = start_trainer(folder, ep=2, budget=4096)
    events = []
    all_to_all = dist.all_to_all_single
    weight_gradient = local_experts.grouped_weight_gradient

    def watched(*arguments, **options):
        work = all_to_all(*arguments, **options)
        if not options.get("async_op"):
            return work
        events.append("start")
        return SimpleNamespace(wait=lambda: events.append("wait") or work.wait())

    dist.all_to_all_single = watched
    local_experts.grouped_weight_gradient = lambda *given: events.append("weight gradient") or weight_gradient(*given)
    trainer.step(mine(batches(1)[0]), WEIGHTED)
    return events


def test_copies_and_shares_travel_together_and_their_gradients_beside_that_of_the_weights(ranks, tiny_models):
    forward = ["start", "start", "wait", "wait"]
    backward = ["start", "start", "weight gradient", "wait", "wait"]
    assert ranks(2, order_of_work, tiny_models("qwen3_moe")) == [4 * forward + 4 * backward] * 2


def choices_with_noisy_logits(folder):
    from tp.trainer import router as routing

    trainer = start_trainer(folder, ep=2, budget=4096, megatron={"activation_checkpointing": True})
    exact = routing.float32_linear
    routing.float32_linear = lambda tokens, weight: exact(tokens, weight) + torch.randn(len(tokens), len(weight))
    choices = []
    router = trainer._policy.module.decoder.layers[0].mlp.router
    router.register_forward_hook(lambda _module, _inputs, output: choices.append(output[1].tolist()))
    trainer.step(mine(batches(1)[0]), WEIGHTED)
    return choices


def test_a_recomputed_layer_keeps_its_choice_of_experts(ranks, tiny_models):
    for first, again in ranks(2, choices_with_noisy_logits, tiny_models("qwen3_moe")):
        assert first == again


def with_the_first_two_experts_only(folder, ep):
    from tp.trainer import router as routing

    exact = routing.float32_linear
    routing.float32_linear = lambda tokens, weight: exact(tokens, weight) - torch.tensor([0, 0, 100, 100])
    return by_tp(folder, batches(), ep=ep)


def test_a_rank_whose_experts_get_no_tokens_takes_the_same_steps(ranks, tiny_models):
    (alone,) = ranks(1, with_the_first_two_experts_only, tiny_models("qwen3_moe"), 1)
    spread, _ = ranks(2, with_the_first_two_experts_only, tiny_models("qwen3_moe"), 2)
    assert spread == pytest.approx(alone, rel=1e-4)
