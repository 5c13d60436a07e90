"""`tp eval` on several sets and steps, and against opponents."""

import csv
import json

import pytest

from tests.results.test_results import queued, run_task  # noqa: F401
from tests.support.games import run_selfplay, selfplay_config
from tests.support.jobs import SUMS, run_method, write_rows
from tp.results.table import Table
from tp.runs.evaluations import ScoredSet, renamed_sets
from tp.runs.metrics import read_metrics, read_samples


def scored(label, accuracy):
    figures = {"accuracy": accuracy, "accuracy_low": accuracy - 0.1, "accuracy_high": accuracy + 0.1, "prompts": 9}
    return ScoredSet(name=label, label=label, source=label, figures=figures)


def test_a_sets_name_stays_text_in_the_table():
    table = Table.of({"step 2": [scored("=a|b_c", 0.5)], "step 4": [scored("=a|b_c", 0.25)]})
    assert table.markdown().splitlines() == [
        "| set | metric | step 2 | step 4 |",
        "| --- | --- | --: | --: |",
        r"| =a\|b\_c | accuracy | 50.0 (40.0 to 60.0) | 25.0 (15.0 to 35.0) |",
    ]
    assert table.csv().splitlines()[1] == "'=a|b_c,accuracy,0.5,0.4,0.6,0.25,0.15,0.35"


@pytest.mark.slow
def test_sets_and_steps_stay_apart(lab, experiment, queued, ranks, tp, tiny_model):  # noqa: F811
    """The model learns to say 7, which one set wants and another half wants."""
    sevens = write_rows(lab.root / "sevens.jsonl", [row | {"answer": "7"} for row in SUMS])
    write_rows(lab.root / "half.jsonl", [row | {"answer": "78"[n % 2]} for n, row in enumerate(SUMS)])
    write_rows(lab.root / "never.jsonl", [row | {"answer": "9"} for row in SUMS])
    policy = {"model_name": str(tiny_model), "train_global_batch_size": 12, "optimizer": {"kwargs": {"lr": 3e-3}}}
    config = {"policy": policy, "data": {"train": sevens}, "sft": {"max_num_epochs": 20}}
    config["checkpointing"] = {"save_period": 10, "metric_name": None}
    experiment(method="sft").config_file.write_text(json.dumps(config))
    ranks(1, run_method, "sft", run := queued("submit", "x", "--profile", "local"), config)

    command = ["eval", "x", "--profile", "local", "--reward", "exact_match", "--max-new-tokens", "4"]
    for flags, words in [
        (["--data", "half.jsonl", "--data", "half=never.jsonl"], "two sets are called half"),
        (["--data", "half.jsonl", "--data", "absent.jsonl"], "absent.jsonl"),
        (["--data", "half.jsonl", "--step", "10,11"], "choose from 10, 20"),
        (["--data", "half.jsonl", "--opponent", "random"], "self-play"),
    ]:
        result = tp(*command, *flags)
        assert (result.code, words in result.err) == (2, True), result.err

    first = queued(*command, "--data", "all=sevens.jsonl", "--data", "half.jsonl", "--step", "all", "--base")
    ranks(1, run_task, first)
    rows = list(csv.DictReader((first / "table.csv").read_text().splitlines()))
    assert [(row["set"], float(row["base"]), float(row["step 20"])) for row in rows] == [
        ("all", 0, 1),
        ("half", 0, 0.5),
    ]
    assert "| set | metric | base | step 10 | step 20 |" in (first / "table.md").read_text()
    assert {one["split"] for one in read_samples(first, 20)} == {"eval/all", "eval/half"}

    for file in ("half.jsonl", "never.jsonl"):
        ranks(1, run_task, queued(*command, "--data", file))
    ranks(1, run_task, other := queued("eval", "x", "--profile", "local", "--data", "all=sevens.jsonl", "--limit", "1"))
    assert renamed_sets(run, other.name) == {"all": "all_2"}  # by the reward math
    by_step = {row["step"]: row for row in read_metrics(run)}
    assert "eval/half/accuracy" in by_step[10]
    accuracies = {
        name: value for name, value in by_step[20].items() if name.endswith("accuracy") and "base" not in name
    }
    assert accuracies == {"eval/all/accuracy": 1, "eval/half/accuracy": 0.5, "eval/accuracy": 0.5} | {
        "eval/never/accuracy": 0,
        "eval/all_2/accuracy": 1,
    }


@pytest.mark.slow
def test_a_self_play_run_meets_opponents(lab, experiment, queued, ranks, tp, tiny_model):  # noqa: F811
    config = selfplay_config(lab.root, tiny_model, checkpointing={"save_period": 1}, evaluation_runs_per_env=12)
    experiment(method="reinforce").config_file.write_text(json.dumps(config))
    selfplay_config(lab.runs, tiny_model)  # where the test's own ranks look for the game
    trained = ranks(1, run_selfplay, run := queued("submit", "x", "--profile", "local"), config)[0]
    code, _, err = tp("eval", "x", "--profile", "local", "-k", "2")
    assert code == 2 and "keep only --opponent" in err

    opponents = ["--opponent", "random", "--opponent", "base", "--opponent", run / "checkpoints/step_1"]
    ranks(2, run_task, folder := queued("eval", "x", "--profile", "local:2", *opponents, "--step", "all", "--base"))
    table = Table.read(folder / "table.json")
    assert table.columns == ("base", "step 1", "step 2")
    assert [row.set.rpartition("vs")[2].strip(" -_") for row in table.rows] == ["random", "base", "step_1"]
    assert all(low <= rate <= high for row in table.rows for rate, low, high in row.cells)
    last = read_metrics(run)[-1]
    assert [last[f"eval/{row.set}/games"] for row in table.rows] == [12, 12, 12]
    assert table.rows[0].cells[-1][0] == pytest.approx(trained[2]["val/win_rate"])
