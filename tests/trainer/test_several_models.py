"""A policy, a trained scalar head and a frozen model of another shape, on one parallel state."""

import pytest
import torch

from tests.fixtures.models import load_model, save_model
from tests.support.parity import RATE, batches, by_transformers, figures, mine, start_trainer, token_logprobs
from tests.trainer.test_checkpoints import save
from tp.errors import InputError
from tp.models.shapes import read_shape
from tp.runs.checkpoints import Checkpoints
from tp.trainer.batch import Loss
from tp.trainer.stored import Safetensors

pytestmark = pytest.mark.slow
VALUE_LOSS = Loss(lambda batch: ((batch.values - batch["weight"]) ** 2, {}))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), "llama", hidden_size=64, num_hidden_layers=3)


def start(policy, critic, teacher, **settings):
    from tp.trainer.trainer import OtherModel

    others = {
        "critic": OtherModel(
            shape=read_shape(critic).with_head("scalar"), weights=Safetensors(critic), learning_rate=RATE
        ),
        "teacher": OtherModel(shape=read_shape(teacher), weights=Safetensors(teacher)),
    }
    return start_trainer(policy, setup={"others": others}, **settings)


def train_both(trainer, steps):
    found = {"policy": [], "critic": []}
    for groups in steps:
        result = trainer.step(mine(groups), VALUE_LOSS, model="critic")
        found["critic"] += [result["loss"], result["grad_norm"]]
        found["policy"] += figures(trainer, [groups])
    return found


def across_a_checkpoint(folders, run, before, after):
    steps = batches(4)
    trainer = start(*folders, **before)
    first = train_both(trainer, steps[:2])
    save(trainer, run)
    trainer, checkpoint = start(*folders, **after), Checkpoints(run).latest()
    trainer.restore(checkpoint.path / "tensors", checkpoint.state["trainer"])
    second = train_both(trainer, steps[2:])
    taught = trainer.logprobs(mine(steps[0]), model="teacher")
    values = trainer.values(mine(steps[0]), model="critic")
    with pytest.raises(InputError, match="has trained policy, critic, and the method now trains policy;"):
        start_trainer(folders[0]).restore(checkpoint.path / "tensors", checkpoint.state["trainer"])
    return {role: first[role] + second[role] for role in first}, taught, values


class Critic(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.body = load_model(folder).model
        self.head = torch.nn.Parameter(torch.zeros(1, self.body.config.hidden_size))

    def values(self, sample):
        hidden = self.body(torch.tensor([sample.ids]), use_cache=False).last_hidden_state[0, :-1]
        return (hidden @ self.head[0])[torch.tensor(sample.trained[1:])]


def value_loss(critic, groups):
    errors = [critic.values(sample) - sample.extras["weight"] for group in groups for sample in group]
    return torch.cat(errors).square().mean()


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("qwen3", {"tp": 2, "megatron": {"sequence_parallel": True}}, {"pp": 2}),
        ("qwen3_moe", {"ep": 2}, {"tp": 2}),
    ],
)
def test_each_model_matches_transformers_across_a_resume(ranks, tiny_models, teacher, tmp_path, family, before, after):
    folders = tiny_models(family), tiny_models("qwen2"), teacher
    trained, taught, values = ranks(2, across_a_checkpoint, folders, tmp_path, before, after)[0]
    critic, group = Critic(folders[1]), batches(4)[0][0]
    assert trained["policy"] == pytest.approx(by_transformers(folders[0], batches(4)), rel=1e-4)
    assert trained["critic"] == pytest.approx(by_transformers(critic, batches(4), value_loss), rel=1e-4)
    for number, sample in enumerate(group):
        assert taught[0][number] == pytest.approx(token_logprobs(load_model(teacher), sample).tolist(), abs=1e-4)
        assert values[0][number] == pytest.approx(critic.values(sample).tolist(), abs=1e-4)
