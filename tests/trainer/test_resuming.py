"""A trainer that expects a checkpoint reads no weights that it replaces, and never computes without weights."""

from unittest.mock import patch

import pytest
import torch

from tests.support.jobs import grpo_config, run_method
from tests.support.parity import batches, figures, mine, start_trainer
from tests.trainer.test_checkpoints import save
from tp.device.colocation import Colocation
from tp.runs.checkpoints import Checkpoints
from tp.trainer.stored import Safetensors

pytestmark = pytest.mark.slow


def counting_reads():
    return patch.object(Safetensors, "read", autospec=True, side_effect=Safetensors.read)


def resumed(folder, run, reference=False, **settings):
    """What an unbroken and a resumed trainer compute, and how many tensors the second read from the model."""
    first, second, third = batches()

    def going_on(trainer):
        return figures(trainer, [second, third]), trainer.logprobs(mine(first), reference=reference)

    trainer = start_trainer(folder, setup={"reference": reference}, **settings)
    figures(trainer, [first])
    save(trainer, run)
    unbroken = going_on(trainer)
    checkpoint = Checkpoints(run).latest()
    with counting_reads() as read:
        trainer = start_trainer(folder, setup={"reference": reference, "resuming": True}, **settings)
        trainer.restore(checkpoint.path / "tensors", checkpoint.state["trainer"])
        return unbroken, going_on(trainer), read.call_count


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {"tp": 2, "precision": "bfloat16"}), ("qwen3", {"pp": 2}), ("qwen3_moe", {"ep": 2}), ("qwen3_5", {})],
)
def test_a_resume_reads_none_of_the_models_weights(ranks, tiny_models, tmp_path, family, settings):
    for unbroken, again, reads in ranks(2, resumed, tiny_models(family), tmp_path, **settings):
        assert again == unbroken
        assert reads == 0


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_and_the_model_under_an_adapter_are_still_read(ranks, tiny_model, tmp_path, lora):
    ((unbroken, again, reads),) = ranks(1, resumed, tiny_model, tmp_path, True, lora_cfg={"enabled": lora})
    assert again == unbroken
    assert reads > 0


def never_restored(folder, precision, sampled_first):
    results = []
    for resuming in (False, True):
        colocation = Colocation()
        setup = {"resuming": resuming, "colocation": colocation, "offload": True}
        trainer = start_trainer(folder, setup=setup, precision=precision)
        sampled = {}
        if sampled_first:
            colocation.take("the sampler", lambda: None)
            sampled = {name: tensor.clone() for name, tensor in trainer.weights(base=True)}
        results.append((sampled, figures(trainer, batches())))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    return results[0][1], results[1][1]


@pytest.mark.parametrize(("precision", "sampled_first"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_without_a_checkpoint_the_weights_are_read_at_their_first_use(ranks, tiny_model, precision, sampled_first):
    usual, expecting = ranks(2, never_restored, tiny_model, precision, sampled_first)[0]
    assert expecting == usual


def reads_of_a_run(folder, config):
    with counting_reads() as read:
        logged = run_method("grpo", folder, config)
    return read.call_count, logged[max(logged)]["train/logprob_gap"]


def test_a_resumed_run_samples_from_its_checkpoint_alone(ranks, tiny_model, tmp_path):
    changes = {"checkpointing": {"enabled": True}, "loss_fn": {"reference_policy_kl_penalty": 0}}
    configs = [grpo_config(tmp_path, tiny_model, grpo={"max_num_steps": steps}, **changes) for steps in (1, 2)]
    (first_reads, _), (reads, gap) = (ranks(1, reads_of_a_run, tmp_path / "run", config)[0] for config in configs)
    assert first_reads > 0
    assert reads == 0
    assert gap < 1e-4
