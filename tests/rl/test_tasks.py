"""Several tasks in one run."""

import json
import os
import re
from collections import Counter

import pytest
import yaml

from tests.lab.test_manual import blocks
from tests.methods.test_grpo_settings import locked_to
from tests.support.jobs import SUMS, grpo_config, merged, run_method, with_its_log, write_rows
from tp.lab.resolve import resolve
from tp.rewards.config import RewardConfig
from tp.rewards.correctness import is_correct, pass_marks
from tp.runs.metrics import read_samples

CODE = [{"prompt": f"Write f{n}.", "tests": f"assert f{n}()"} for n in range(4)]
BY_SOURCE, BY_COLUMN = map(yaml.safe_load, blocks("tasks.md", "yaml"))
REWARDS = """
def even(completion):
    return float(sum(map(ord, completion.text)) % 2 == 0)

def of_sums(completion):
    return None if completion.answer is None else len(completion.text) / 100
"""
SHORT_CALLS = """
import string
from openai import OpenAI

def run(task):
    def ask(messages, **more):
        return OpenAI().chat.completions.create(model="m", messages=messages, **more)

    first = ask(task.prompt, stop=list(string.ascii_letters), temperature=1.5).choices[0].message
    assert not set(first.content) & set(string.ascii_letters)
    one, other = ask(task.prompt, temperature=0, n=2).choices
    assert one.message.content == other.message.content
    more = ask([*task.prompt, first, {"role": "user", "content": "More."}], max_tokens=3)
    assert more.usage.completion_tokens <= 3
    return sum(map(ord, more.choices[0].message.content)) % 1000 / 1000
"""


@pytest.fixture
def mixed(lab, experiment, tiny_model):
    """Writes the experiment x, beside the files that the manual's examples name."""
    maths = [row | {"data_source": "openai/gsm8k"} for row in SUMS]
    write_rows(
        lab.root / "mixed.jsonl",
        maths
        + [{"question": row["prompt"], "answer": None, "tests": row["tests"], "data_source": "code"} for row in CODE],
    )
    others = [{"question": "9+9?", "answer": "18"}]
    for name, rows in {
        "maths": SUMS,
        "code": CODE,
        "maths-test": others,
        "contest": [CODE[0] | {"prompt": "?"}],
    }.items():
        write_rows(lab.root / f"{name}.jsonl", rows)
    made = experiment()
    return lambda config: made.config_file.write_text(
        json.dumps(merged({"policy": {"model_name": str(tiny_model)}}, config))
    )


@pytest.mark.parametrize("config", [BY_SOURCE, BY_COLUMN], ids=["sources", "a column"])
def test_the_manuals_examples_pass_the_checks(tp, mixed, bubblewrap, config):
    mixed(config)
    code, _, err = tp("submit", "x", "--profile", "h200:1", "--dry-run")
    assert code == 0, err
    assert not re.search("reward|math |code ", err), err


def test_maths_plus_code_under_one_reward_is_refused_before_the_queue(tp, mixed):
    mixed({"data": {"train": [{"data_path": "maths.jsonl"}, {"data_path": "code.jsonl"}]}})
    code, _, err = tp("submit", "x", "--profile", "h200:1", "--dry-run")
    assert code == 2
    assert "code.jsonl" in err and "docs/tasks.md" in err


def test_in_a_file_of_several_tasks_a_row_needs_an_answer_if_its_reward_does(tp, lab, mixed, bubblewrap):
    mixed(BY_COLUMN)
    with open(lab.root / "mixed.jsonl", "a") as file:
        print(json.dumps({"question": "8+8?", "anwser": "16", "data_source": "openai/gsm8k"}), file=file)
    code, _, err = tp("submit", "x", "--profile", "h200:1", "--dry-run")
    assert code == 2 and "mixed.jsonl:17" in err, err


def test_code_without_any_tests_is_refused(tp, mixed, bubblewrap):
    mixed({"data": {"train": {"data_path": "maths.jsonl"}}, "rewards": ["code"]})
    code, _, err = tp("submit", "x", "--profile", "h200:1", "--dry-run")
    assert code == 2 and "code needs the column tests" in err, err
    code, _, err = tp("submit", "x", "--profile", "h200:1", "--dry-run", "-s", "rewards=[math, code]")
    assert code == 0 and "code returned None for every row" in err, err


@pytest.mark.parametrize(
    ("metric", "words"), [("val/contst/accuracy", "val/contest/accuracy"), ("val/contest/pass@16", "logs no")]
)
def test_a_metric_that_no_task_logs(tp, mixed, metric, words):
    mixed(BY_SOURCE)
    assert words in tp("validate", "x", "-s", f"checkpointing.metric_name={metric}").err
    assert "metric_name" not in tp("validate", "x", "-s", "checkpointing.metric_name=val/contest/pass@8").err


def test_a_spreadsheets_header_names_the_task(tp, lab, mixed):
    (lab.root / "sheet.csv").write_text("Question,Answer,Data Source\n1+1?,2,sums\n2+2?,4,other\n")
    mixed({"data": {"train": {"data_path": "sheet.csv", "task_key": "Data Source"}}})
    assert tp("validate", "x").code == 0


def source(**keys):
    return {"data_path": "maths.jsonl", **keys}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            {"train": [source(rewards=["format"])]},
            "data.train.0.rewards: is a task's setting, so the source needs a name",
        ),
        ({"train": source(name="reward")}, "metrics already use reward"),
        ({"train": source(name="a", rewards=["maths"])}, "did you mean math?"),
        ({"train": source(name="a", rewards=[])}, "data.train.rewards: the list is empty"),
        ({"train": source(name="sums"), "validation": source(name="b", like="sum")}, "did you mean sums?"),
        ({"train": [source(name="a", max_new_tokens=n) for n in (1, 2)]}, "give this one another name, and like: a"),
        ({"train": source(task_key="source")}, "has no 'source', which task_key names"),
        (
            {"train": {"data_path": "mixed.jsonl", "task_key": "data_source"}, "tasks": [{"name": "code"}]},
            "'openai/gsm8k', which data.tasks lacks",
        ),
        ({"train": source(), "tasks": [{"name": "a"}]}, "no source has a task_key"),
        ({"train": {"name": "a", "num_seeds": 9}}, "the task needs an environment"),
        ({"train": source(name="a", environment={"name": "agent"})}, "exactly one of function and command"),
    ],
)
def test_mistakes(tp, mixed, data, words):
    mixed({"data": data})
    assert words in tp("validate", "x").err


def test_several_validation_samples_need_a_temperature(tp, experiment):
    experiment("grpo: {val_num_generations_per_prompt: 4}")
    assert "set policy.generation.val_temperature" in tp("validate", "x").err


@pytest.mark.parametrize(
    ("rewards", "has_environment", "marks"),
    [
        (["math", "format", "mine.py"], True, {"math": 1}),
        (["length", "mine.py", {"name": "penalty.py", "weight": -1}], True, {"mine.py": 1}),
        (["math", {"name": "judge", "pass_mark": 0.7}], False, {"judge": 0.7}),
        (["format"], True, {"environment": 1}),
        (["format", "reward_model"], False, {}),
    ],
)
def test_which_rewards_decide(rewards, has_environment, marks):
    entries = [RewardConfig.model_validate(one) for one in rewards]
    assert pass_marks({one.name: one for one in entries}, has_environment, None) == marks


def test_a_well_formed_wrong_answer_is_not_correct():
    assert not is_correct({"math": 0, "format": 1}, {"math": 1})
    assert is_correct({"code": 1}, {"math": 1, "code": 1})
    assert not is_correct({"format": 1}, {"math": 1})


@pytest.mark.parametrize(("version", "meaning"), [("1.1", "reward"), ("1.2", "correct")])
def test_an_older_lock_keeps_its_accuracy(experiment, version, meaning):
    assert resolve(locked_to(experiment(), version)).config.grpo.val_accuracy == meaning


def test_rewards_of_style_alone_give_no_accuracy(tp, experiment):
    experiment("rewards: [length]")
    assert "logs no val/accuracy" in tp("validate", "x").err


@pytest.mark.slow
def test_each_task_has_its_rewards_limits_and_curves(ranks, tiny_model, tmp_path):
    from tests.support.episodes import write_environments

    config = grpo_config(tmp_path, tiny_model, policy={"max_total_sequence_length": 160})
    (tmp_path / "mine.py").write_text(REWARDS)
    sums, code = config["data"]["train"], write_rows(tmp_path / "code.jsonl", CODE)
    game = {"name": f"{write_environments(tmp_path)}:Echo", "options": {"turns": 2}}
    config["rewards"] = ["mine.py:even", "mine.py:of_sums"]
    config["data"] = {
        "train": [
            sums | {"name": "sums", "weight": 2, "stop_strings": list("abcdefghijklmnopqrstuvwxyz")},
            code | {"name": "code", "weight": 1, "max_new_tokens": 20},
            {"name": "game", "weight": 1, "num_seeds": 6, "environment": game, "rewards": [], "max_new_tokens": 2},
        ],
        "validation": [sums | {"name": "sums"}, code | {"name": "contest", "like": "code"}],
    }
    config["grpo"] |= {"num_prompts_per_step": 24, "num_generations_per_prompt": 2, "max_num_steps": 1}
    config["grpo"] |= {"max_val_samples": 3, "val_num_generations_per_prompt": 4, "samples_to_log": 99}
    config["policy"]["generation"]["val_temperature"] = 1.0
    metrics = ranks(2, run_method, "grpo", tmp_path / "run", config)[0][1]
    assert [metrics[f"train/{name}/prompts"] for name in ("sums", "code", "game")] == [12, 6, 6]
    assert metrics["train/sums/response_length"] < 6 and 10 < metrics["train/code/response_length"] <= 20
    assert metrics["train/game/turns"] == 2 and metrics["train/game/response_length"] <= 4
    assert metrics["train/reward/of_sums"] == metrics["train/sums/reward/of_sums"] > 0
    assert {"train/code/reward/of_sums", "train/game/reward/even", "train/sums/turns"}.isdisjoint(metrics)
    assert metrics["train/logprob_gap"] < 1e-4

    samples = [one for one in read_samples(tmp_path / "run", 1) if one["split"] == "validation"]
    assert Counter(one["task"] for one in samples) == {"sums": 12, "contest": 12}
    right = [one["reward"] == 1 for one in samples if one["task"] == "contest"]
    assert metrics["val/contest/accuracy"] == pytest.approx(sum(right) / 12)
    assert metrics["val/contest/pass@4"] == pytest.approx(sum(any(right[i : i + 4]) for i in (0, 4, 8)) / 3)
    assert metrics["val/contest/response_length"] > 10
    assert metrics["val/sums/accuracy"] == 0 < metrics["val/sums/reward"]  # of_sums never reaches 1


@pytest.mark.slow
def test_a_response_that_no_reward_scores_is_left_out(ranks, tiny_model, tmp_path):
    config = grpo_config(tmp_path, tiny_model, rewards=["mine.py:of_sums"], grpo={"num_prompts_per_step": 16})
    (tmp_path / "mine.py").write_text(REWARDS)
    config["data"]["train"] = [config["data"]["train"], write_rows(tmp_path / "code.jsonl", CODE)]
    _, log = ranks(1, with_its_log, "grpo", tmp_path / "run", config)[0]
    assert re.search("16 of 64 completions .*left out.*every reward returned None", log)
    assert "no response counts as correct, though some earned a reward" in log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai", "smolagents"])
def test_an_agents_first_ratio_is_1(ranks, tmp_path, name):
    from tests.fixtures.models import save_model

    smol = blocks("agents.md", "python")[1]
    (tmp_path / "mine.py").write_text(SHORT_CALLS if name == "openai" else smol)
    model = save_model(tmp_path / "model", max_position_embeddings=8192, hidden_size=64, num_hidden_layers=2)
    config = grpo_config(
        tmp_path,
        model,
        environment={"name": "agent", "options": {"function": "mine.py:run"}, "max_turns": 8},
        policy={"max_total_sequence_length": 8192, "generation": {"temperature": 0.8}},
        grpo={"num_prompts_per_step": 1, "num_generations_per_prompt": 2, "max_num_steps": 1, "val_at_end": False},
    )
    metrics = ranks(1, run_method, "grpo", tmp_path / "run", config)[0][1]
    assert (metrics["train/episode_errors"], metrics["train/unfinished"]) == (0, 0)
    assert metrics["train/turns"] >= 3
    assert metrics["train/logprob_gap"] < 1e-4 < metrics["train/grad_norm"]
    assert name == "smolagents" or metrics["train/sequences"] == 3


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("TP_TEST_VERIFIERS"), reason="needs the Python that docs/agents.md makes")
def test_a_task_set_of_verifiers_trains_from_its_own_python(ranks, tmp_path):
    from tests.fixtures.models import save_model

    (tmp_path / "mine.py").write_text(blocks("agents.md", "python")[2])
    model = save_model(tmp_path / "model", max_position_embeddings=2048, hidden_size=64, num_hidden_layers=2)
    config = grpo_config(
        tmp_path,
        model,
        data=None,
        environment={"name": "agent", "options": {"command": f"{os.environ['TP_TEST_VERIFIERS']} mine.py"}},
        policy={"max_total_sequence_length": 2048},
        grpo={"num_prompts_per_step": 1, "num_generations_per_prompt": 2, "max_num_steps": 1, "val_at_end": False},
    )
    metrics = ranks(1, run_method, "grpo", tmp_path / "run", config)[0][1]
    assert (metrics["train/episode_errors"], metrics["train/turns"]) == (0, 1)
    assert metrics["train/env/check_answer_reward_func"] == metrics["train/reward/environment"]
    assert metrics["train/logprob_gap"] < 1e-4 < metrics["train/grad_norm"]
    assert "legs" in json.dumps(read_samples(tmp_path / "run", 1)[0]["prompt"])
