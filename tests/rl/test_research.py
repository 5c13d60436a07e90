"""The ideas in docs/research.md, as the page has them."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.lab.test_manual import blocks
from tests.support.jobs import SUMS, grpo_config, make_job, merged, run_method, with_its_log
from tests.support.rl import first_step, noting_groups, rl_config, save_teacher
from tp.runs.metrics import read_metrics, read_samples

FILES = {code.splitlines()[0].removeprefix("# "): code for code in blocks("research.md", "python")}
LOSS, ESTIMATOR, RETIRE, UNSOLVED = map(yaml.safe_load, blocks("research.md", "yaml"))
# Sums with an odd result are always solved. The others never are, and their rewards differ.
ODD = "def score(completion):\n    return int(completion.answer) % 2 or sum(map(ord, completion.text)) % 97 / 400\n"
EACH_ANSWER = Counter(row["answer"] for row in SUMS)


def write_files(lab):
    for path, code in FILES.items():
        (lab / path).parent.mkdir(parents=True, exist_ok=True)
        (lab / path).write_text(code)


def test_each_is_under_thirty_lines_of_public_names():
    assert len(FILES) == 4
    for code in FILES.values():
        assert len(code.splitlines()) < 30
        assert not re.search(r"from tp|import tp\.|\._", code)


@pytest.mark.parametrize("example", [LOSS, ESTIMATOR, RETIRE, UNSOLVED])
def test_each_validates(tp, lab, experiment, example):
    write_files(lab.root)
    experiment(yaml.safe_dump(example))
    assert tp("validate", "x") == (0, "", "")


@pytest.mark.slow
def test_the_mask_and_the_estimator_with_two_updates_a_step(ranks, tiny_model, tmp_path):
    write_files(tmp_path)
    config = merged(grpo_config(tmp_path, tiny_model, **LOSS, **ESTIMATOR), {"policy": {"train_global_batch_size": 6}})
    metrics, groups = first_step(ranks(2, noting_groups, "grpo", tmp_path / "run", config))
    assert metrics["train/kept"] == pytest.approx(0.2, abs=0.03)
    assert metrics["train/threshold"] > metrics["train/entropy"]
    assert metrics["train/grad_norm"] > 0
    advantages = [value for group in groups for one in group.trajectories for value in one.extras["advantage"]]
    assert sum(advantages) == pytest.approx(0, abs=1e-6)
    assert sum(value**2 for value in advantages) == pytest.approx(len(advantages) - 1)


def curriculum_config(folder, model, example, **loop):
    write_files(folder)
    own = {"max_num_epochs": 3, "max_num_steps": 99, "num_generations_per_prompt": 2, "samples_to_log": 99}
    config = grpo_config(folder, model, grpo=example["grpo"] | own | {"val_period": 0, "val_at_end": False} | loop)
    (folder / "common/rewards/vowels.py").write_text(ODD)
    return merged(config, {"checkpointing": {"enabled": True, "save_period": 99}})


def answers_trained(run):
    samples = [one for row in read_metrics(run) for one in read_samples(run, row["step"])]
    return [one["answer"] for one in samples[::2]]


@pytest.mark.slow
def test_the_curriculum_drops_solved_prompts_and_resumes_on_other_ranks(ranks, tiny_model, tmp_path):
    config = curriculum_config(tmp_path, tiny_model, UNSOLVED)
    [logged] = ranks(1, run_method, "grpo", unbroken := tmp_path / "unbroken", config)
    expected = {answer: count * (1 if int(answer) % 2 else 3) for answer, count in EACH_ANSWER.items()}
    assert Counter(answers_trained(unbroken)) == expected

    ranks(2, run_method, "grpo", run := tmp_path / "run", merged(config, {"grpo": {"max_num_steps": 4}}))
    assert (
        ranks(2, run_method, "grpo", run, config)[0][8]["train/curriculum/passed_over"]
        == logged[8]["train/curriculum/passed_over"]
        > 0
    )
    assert answers_trained(run) == answers_trained(unbroken)

    # Only unsolved prompts have advantages, and each of those weighs 2.
    plain = merged(config, {"grpo": {"curriculum": None, "max_num_steps": 1}})
    norm = ranks(1, run_method, "grpo", tmp_path / "plain", plain)[0][1]["train/grad_norm"]
    assert logged[1]["train/grad_norm"] == pytest.approx(2 * norm)


@pytest.mark.slow
def test_a_run_ends_and_saves_once_every_prompt_has_retired(ranks, tiny_model, tmp_path):
    retire = {"grpo": {"curriculum": {"name": "retire_solved", "options": {"threshold": 0, "patience": 2}}}}
    config = curriculum_config(tmp_path, tiny_model, retire, max_num_epochs=10**9, num_prompts_per_step=6)
    logged, log = ranks(1, with_its_log, "grpo", tmp_path / "run", config)[0]
    assert [logged[step]["train/curriculum/retired"] for step in logged] == [0, 0, 6, 12]
    assert "chooses none of the prompts any more" in log
    assert "saved step 4" in log


def run_the_plugin(folder, config):
    scope = {}
    exec(FILES["my_distillation.py"], scope)
    job = make_job("grpo", folder, None)
    scope["run"](type(job)(**vars(job) | {"config": scope["Config"].model_validate(config)}))


@pytest.mark.slow
def test_the_plugin_distils_as_the_built_in_method_does(ranks, tiny_model, tmp_path):
    changes = {"teacher": {"model_name": str(save_teacher(tmp_path / "teacher"))}, "rewards": []}
    ranks(2, run_the_plugin, tmp_path / "plugin", rl_config("distil", tmp_path, tiny_model, **changes))
    config = rl_config("distillation", tmp_path, tiny_model, {"topk_logits_k": None}, **changes)
    logged = ranks(2, run_method, "distillation", tmp_path / "run", config)[0]
    for row in read_metrics(tmp_path / "plugin"):
        for name in ("train/loss", "train/grad_norm"):
            assert row[name] == pytest.approx(logged[row["step"]][name], rel=1e-4)
    assert logged[3]["val/loss"] > 0


@pytest.mark.slow
def test_a_method_with_its_own_loss_says_that_loss_fn_is_unread(ranks, tiny_model, tmp_path):
    changes = {"teacher": {"model_name": str(tiny_model)}, "loss_fn": {"entropy_coef": 0.01}}
    config = rl_config("distillation", tmp_path, tiny_model, {"max_num_steps": 1}, **changes)
    assert "loss_fn.entropy_coef does nothing" in ranks(1, with_its_log, "distillation", tmp_path / "run", config)[0][1]


def test_the_plugin_is_planned_with_its_teacher(tp, lab, plant):
    plant("my_distillation", FILES["my_distillation.py"].replace("my_distillation:", "planted_my_distillation:"))
    assert tp("new", "x", "--method", "my/distil").code == 0
    config = {"policy": {"model_name": "Qwen/Qwen3-1.7B"}, "teacher": {"model_name": "Qwen/Qwen3-8B"}, "rewards": []}
    Path("experiments/x/config.yaml").write_text(json.dumps(config | {"data": {"train": {"dataset_name": "a/b"}}}))
    plan = tp("plan", "x", "--profile", "h200:1", "--json").json()
    assert plan["memory_gib"]["reference"] == pytest.approx(2 * 8.19e9 / 2**30, rel=0.01)
