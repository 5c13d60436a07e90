"""What a researcher may get wrong, and what tp says of it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.lab.test_manual import blocks
from tests.support.jobs import SUMS, write_rows
from tp.config.schema import Context
from tp.data.example import Example
from tp.errors import InputError
from tp.methods.grpo import advantages
from tp.rl.curriculum import CurriculumConfig

CODE = """
import tp

def loss(batch, share: float = 0.2):
    return batch["advantages"] * batch.logprobs, {}

def with_reference(batch):
    return (batch.logprobs - batch["reference"]) * (batch["teacher"] if "teacher" in batch else 1), {}

class Mine(tp.Curriculum):
    def choose(self, key, example): ...

class Typo(tp.Curriculum):
    def observe(self, key, example, results): ...
    def weight(self, key, example): ...

class Idle(tp.Curriculum):
    def pick(self, key, example): ...

class Bare:
    def choose(self, key, example): ...
"""


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("grpo", "loss_fn.function=mine.py:loss", "mine.py:5: a batch has no advantages; did you mean advantage?"),
        ("grpo", "loss_fn.function=mine.py:with_reference", "set loss_fn.load_reference to true"),
        ("grpo", "loss_fn.function=mine.py:los", "defines no function los; did you mean loss?"),
        ("grpo", "loss_fn.function=mine.py", "needs :FUNCTION after it; choose from loss, with_reference"),
        ("grpo", "loss_fn.function=sapo", "sapo names no code"),
        ("grpo", "loss_fn.function=mine.py:loss loss_fn.options.shares=1", "did you mean share?"),
        ("grpo", "loss_fn.function=mine.py:loss loss_fn.use_cispo=true", "function takes the place of tp's loss"),
        ("grpo", "loss_fn.sapo_tau_pos=2", "does nothing, since use_sapo is false"),
        ("grpo", "grpo.adv_estimator.name=gdpoo", "choose from grpo, gdpo, or name your own"),
        ("grpo", "grpo.curriculum.name=mine.py:Typo", "a method weight, which nothing calls; did you mean weigh?"),
        ("grpo", "grpo.curriculum.name=mine.py:Idle", "Idle would do nothing"),
        ("grpo", "grpo.curriculum.name=mine.py:Bare", "derive it from tp.Curriculum"),
        ("ppo", "value.model_name=/nowhere", "value.model_name: "),
        ("grpo", "grpo.curriculum.name=retire_solved grpo.curriculum.options.revisit=2", "revisit"),
        ("grpo", "grpo.curriculum.name=mine.py:Mine grpo.curriculum.options.x=2", "options.x"),
        ("grpo", "rewards=[reward_model]", "options.model_name"),
        ("ppo", "ppo.num_generations_per_prompt=1 ppo.use_dynamic_sampling=true", "would drop every group"),
        (
            "ppo",
            "ppo.curriculum.name=retire_solved ppo.curriculum.options.metric=reward/maths",
            "did you mean reward/math?",
        ),
        ("distillation", "distillation.curriculum.name=retire_solved", "by their rewards, and there are none"),
        ("ppo", "ppo.max_num_steps=5", "the policy is never trained"),
        ("ppo", "loss_fn.use_kl_in_reward=true", "does nothing while reference_policy_kl_penalty is 0"),
        ("distillation", "loss_fn.entropy_coef=0.01", "does nothing on the top k"),
        ("distillation", "loss_fn.kl_type=forward distillation.topk_logits_k=null", "topk_logits_k is null"),
        ("distillation", "checkpointing.metric_name=val/accuracy", "logs no val/accuracy"),
        ("rm", "policy.lora_cfg.enabled=true", "would leave the scalar head untrained"),
    ],
)
def test_on_the_login_node(tp, lab, experiment, method, settings, words):
    experiment(method=method)
    (lab.root / "mine.py").write_text(CODE)
    assert words in tp("validate", "x", *(f"--set={one}" for one in settings.split())).err


def test_the_manuals_teacher_for_grpo(tp, experiment):
    experiment(*blocks("distillation.md", "yaml"))
    assert tp("validate", "x", "--profile", "h200:8") == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file["model"]["vocab"].update(a=14, b=13), "its ids stand for other tokens"),
        (lambda file: file["added_tokens"][1].update(content="<|User|>"), "the id 1 is <|User|> in it"),
        (lambda file: file["added_tokens"].append({"id": 100, "content": "<think>"}), None),
    ],
    ids=["other ids", "another special token", "one more token"],
)
def test_a_teachers_tokenizer(tp, lab, experiment, tiny_model, change, words):
    teacher = shutil.copytree(tiny_model, lab.root / "teacher")
    change(tokenizer := json.loads((teacher / "tokenizer.json").read_text()))
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    experiment(f"policy: {{model_name: {tiny_model}}}\nteacher: {{model_name: teacher}}", method="distillation")
    code, _, err = tp("validate", "x")
    assert code == (2 if words else 0)
    assert (
        not words
        or f"config.yaml:2: teacher.model_name: the teacher has another tokenizer than the policy ({words}" in err
    )


@pytest.mark.slow
def test_a_language_model_is_no_reward_model(tp, lab, experiment, tiny_model):
    data = write_rows(lab.root / "rows.jsonl", SUMS)
    rewards = [{"name": "reward_model", "options": {"model_name": str(tiny_model)}}]
    config = {"policy": {"model_name": str(tiny_model)}, "data": {"train": data}, "rewards": rewards}
    experiment().config_file.write_text(json.dumps(config))
    assert "has no score.weight, so it gives no scores" in tp("submit", "x", "--profile", "h200:1", "--dry-run").err
    assert "a reward model scores only after" in tp("validate", "x", "-s", "grpo.use_dynamic_sampling=true").err


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda batch: batch.logprobs, "returned a Tensor; return a loss for each token, and a dict"),
        (lambda batch: (batch.logprobs.mean(), {}), r"a tensor of shape \[\] for 3 tokens"),
        (lambda batch: (batch.logprobs.detach(), {}), "has no gradient"),
    ],
)
def test_a_loss_of_the_wrong_form(loss, words):
    from tp.rl.loss import checked

    with pytest.raises(InputError, match=words):
        checked("mine.py:loss", loss, SimpleNamespace(logprobs=torch.ones(3, requires_grad=True)))


def test_an_exception_in_a_loss_names_the_loss_and_the_line():
    from tp.rl.loss import checked

    with pytest.raises(RuntimeError, match=r"mine.py:loss failed: KeyError: 'b' \(test_mistakes.py:\d+\)"):
        checked("mine.py:loss", lambda batch: batch["b"], {})


@pytest.mark.parametrize(
    ("result", "words"),
    [(None, "returned None"), ([1], "1 values for 2"), ([[1, 2], 0], r"\[2\] values for 3"), ([np.nan, 0], "NaN")],
)
def test_advantages_of_the_wrong_form(result, words):
    group = SimpleNamespace(example=Example([]), trajectories=[SimpleNamespace(length=3, reward=1)] * 2)
    with pytest.raises(InputError, match=words):
        advantages.checked("mine.py", lambda _: result, group)


@pytest.mark.parametrize("state", [{1: 2}, {"a": {1}}, {"a": (1, 2)}, {"a": float("nan")}], ids=str)
def test_a_curriculums_state_that_a_checkpoint_would_change(tmp_path, state):
    from tp.rl.prompt_choice import PromptChoice

    choice = PromptChoice(CurriculumConfig(name="retire_solved"), Context(tmp_path, tmp_path), seed=0)
    choice._curriculum.state = state
    with pytest.raises(InputError, match="dicts whose keys are texts"):
        choice.state()
