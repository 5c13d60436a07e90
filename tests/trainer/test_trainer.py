"""Divisors, log-probs, the schedule, LoRA, and what must stay equal between ranks."""

from dataclasses import replace

import pytest
import torch

from tests.fixtures.models import load_model
from tests.support.parity import WEIGHTED, batches, by_transformers, figures, mine, start_trainer, token_logprobs
from tp.errors import InputError, JobError
from tp.trainer.batch import Loss, Sample

pytestmark = pytest.mark.slow


def divisors(folder):
    trainer = start_trainer(folder, budget=8)
    ones = Loss(lambda batch: (batch.logprobs * 0 + 1, {}))
    sample = Sample(list(range(31)), [False] * 6 + [True] * 25)
    skipped, empty = replace(sample, skip=True), replace(sample, trained=[False] * 31)
    cases = [[[sample]], [[sample, skipped], [skipped, skipped]], [[empty]], []]
    per_sample = Loss(lambda batch: (batch.mean(batch.logprobs * 0 + 1), {}), per="sample")
    results = [trainer.step(mine(groups), ones) for groups in cases]
    results.append(trainer.step(mine([[sample, skipped, empty]]), per_sample))
    return [(result["loss"], result["grad_norm"]) for result in results]


def test_the_divisor_counts_trained_tokens_and_skipped_samples(ranks, tiny_model):
    assert ranks(2, divisors, tiny_model) == [[(1, 0), (0.25, 0), (0, 0), (0, 0), (0.5, 0)]] * 2


def logprobs(folder, groups, **settings):
    trainer = start_trainer(folder, setup={"reference": True, "temperature": 0.6}, **settings)
    before = trainer.logprobs(mine(groups))
    entropy = trainer.evaluate(mine(groups), WEIGHTED)["entropy"]
    figures(trainer, batches(1))
    return before, entropy, trainer.logprobs(mine(groups)), trainer.logprobs(mine(groups), reference=True)


@pytest.mark.parametrize("lora", [False, True])
def test_logprobs_return_to_their_rank_and_the_reference_stays(ranks, tiny_model, lora):
    """The vocabulary is padded here, so padding in a softmax would show."""
    (groups,), model = batches(1), load_model(tiny_model).requires_grad_(False)
    entropies = [
        torch.distributions.Categorical(logits=model(torch.tensor([one.ids])).logits[0, :-1] / 0.6).entropy()[
            one.trained[1:]
        ]
        for group in groups
        for one in group
    ]
    for rank, found in enumerate(ranks(4, logprobs, tiny_model, groups, tp=2, lora_cfg={"enabled": lora})):
        before, after, reference = ([x for group in found[i] for row in group for x in row] for i in (0, 2, 3))
        expected = [x for group in groups[rank::4] for one in group for x in token_logprobs(model, one, 0.6).tolist()]
        assert before == pytest.approx(expected, abs=1e-4)
        assert reference == pytest.approx(before, abs=1e-5)
        assert not before or after != pytest.approx(before, abs=1e-2)
        assert found[1] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-5)


def embeddings(folder, pp):
    trainer = start_trainer(folder, pp=pp)
    copies = []
    for groups in [None, *batches(2)]:
        figures(trainer, [groups] if groups else [])
        weight = trainer._policy.module.shared_embedding_or_output_weight()
        copies.append(None if weight is None else weight.detach().clone())
    return copies


@pytest.mark.parametrize("pp", [2, 4])
def test_both_copies_of_a_tied_embedding_stay_equal(ranks, tiny_model, pp):
    first, *_, last = ranks(pp, embeddings, tiny_model, pp)
    assert all(map(torch.equal, first, last))
    assert not torch.equal(first[0], first[-1])


def adapted(folder, **settings):
    trainer = start_trainer(folder, **settings)
    initial = {name: tensor.clone() for name, tensor in trainer.weights()}
    return initial, figures(trainer, batches()), {name: tensor.clone() for name, tensor in trainer.weights()}


@pytest.mark.parametrize(
    ("family", "count", "modules", "settings"),
    [
        ("qwen2", 2, [], {"tp": 2}),
        ("llama", 4, ["v_proj", "up_proj", "down_proj"], {"tp": 2, "pp": 2, "megatron": {"sequence_parallel": True}}),
        ("qwen3", 4, ["k_proj"], {"tp": 4}),
        ("qwen3", 4, ["o_proj"], {"pp": 2, "megatron": {"activation_checkpointing": True}}),
        ("qwen3_moe", 2, ["q_proj", "o_proj"], {"tp": 2, "ep": 2}),
        ("qwen3_5", 4, ["q_proj", "gate_proj"], {"pp": 4}),
    ],
)
def test_lora_matches_peft(ranks, tiny_models, family, count, modules, settings):
    import peft

    lora = {"enabled": True, "dim": 4, "alpha": 12, "target_modules": modules}
    initial, found, final = ranks(count, adapted, tiny_models(family), lora_cfg=lora, **settings)[0]
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=modules or "all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_model(tiny_models(family)), config)
    assert initial.keys() == peft.get_peft_model_state_dict(model).keys()
    peft.set_peft_model_state_dict(model, initial)
    assert found == pytest.approx(by_transformers(model, batches()), rel=1e-4)
    torch.testing.assert_close(final, peft.get_peft_model_state_dict(model), atol=2e-4, rtol=0)


def diverge(folder):
    start_trainer(folder).step(mine(batches(1)[0]), Loss(lambda batch: (batch.logprobs / 0, {})))


def test_a_loss_that_is_not_finite_ends_the_job(ranks, tiny_model):
    with pytest.raises(JobError, match="the loss is -inf in update 1"):
        ranks(2, diverge, tiny_model)


def test_weights_that_contradict_the_config_are_named(ranks, tiny_model, tmp_path):
    for file in tiny_model.iterdir():
        (tmp_path / file.name).write_bytes(
            file.read_bytes().replace(b'"intermediate_size": 96', b'"intermediate_size": 64')
        )
    with pytest.raises(InputError, match=r"layers.0.mlp.gate_proj.weight is \[96, 128\], and config.json implies \[64"):
        ranks(1, start_trainer, tmp_path)


@pytest.mark.parametrize(
    ("style", "expected"),
    [("constant", [5, 10, 10, 10, 10, 10]), ("linear", [5, 10, 10, 8, 6, 4]), ("cosine", [5, 10, 10, 8.828, 6, 3.172])],
)
def test_the_learning_rate_warms_up_and_decays(style, expected):
    from tp.trainer.config import PolicyConfig
    from tp.trainer.schedule import learning_rate

    schedule = {"lr_warmup_iters": 2, "lr_decay_style": style, "min_lr": 2e-3}
    settings = {"optimizer": {"kwargs": {"lr": 1e-2}}, "megatron_cfg": {"scheduler": schedule}}
    policy = PolicyConfig.model_validate({"model_name": "m", **settings})
    assert [1000 * learning_rate(policy, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-3)
