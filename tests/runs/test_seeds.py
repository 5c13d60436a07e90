"""`tp compare` over seeds, and what may be a sweep's best."""

import re

import pytest

from tp.runs.records import SweepRecord


@pytest.fixture
def sweep(make_run):
    results = {1e-5: [0.2, 0.4, 0.6], 2e-5: [0.5, 0.6, 0.7], 3e-5: [0.8, 0.99, 0.98]}
    outcomes = {0.99: "failed", 0.98: "pruned"}
    runs = [
        make_run(
            f"s-{lr}-{seed}",
            outcomes.get(value, "completed"),
            {"optimizer": {"lr": lr}, "seed": seed, "weight": 1.0 if seed else 1},
            [value / 2, value],
            sweep="s",
        )
        for lr, values in results.items()
        for seed, value in enumerate(values)
    ]
    runs[0].home.mkdir(parents=True)
    SweepRecord(runs=tuple(run.id for run in runs)).write(runs[0].home / "sweep.json")


def test_a_failed_or_unfinished_run_is_never_the_best(sweep, tp):
    runs = tp("compare", "s", "--json").json()
    assert [run["objective"] for run in (runs[0], *runs[-2:])] == [0.8, 0.99, 0.98]
    assert [line.split()[0] for line in tp("compare", "s").out.splitlines()[-3:]] == ["7", "-", "-"]
    assert set(runs[0]["config"]) == {"optimizer.lr", "seed"}  # 1.0 is 1


def test_mean_and_spread(sweep, tp):
    groups = tp("compare", "s", "--group-by", "lr", "--plot", "--json").json()
    assert [(one["config"]["optimizer.lr"], one["completed"]) for one in groups] == [(2e-5, 3), (1e-5, 3), (3e-5, 1)]
    assert groups[1]["metrics"]["val/accuracy"] == pytest.approx(
        {"mean": 0.4, "std": 0.2, "min": 0.2, "max": 0.6, "count": 3}
    )
    assert [point["std"] for point in groups[1]["curves"]["val/accuracy"]] == pytest.approx([0.1, 0.2])
    out = tp("compare", "s", "--group-by", "optimizer.lr", "--plot").out
    assert "0.6 ± 0.1 (0.5 to 0.7)" in out
    assert "·" in out


def test_a_key_that_is_wrong_or_leaves_others_mixed(sweep, tp):
    assert "did you mean optimizer.lr?" in tp("compare", "s", "--group-by", "optimiser.lr").err
    assert "also differ in optimizer.lr" in tp("compare", "s", "--group-by", "seed").err


def test_a_key_that_all_share_gives_one_group(sweep, tp):
    [group] = tp("compare", "s-1e-05-0", "s-1e-05-1", "--group-by", "lr", "--json").json()
    assert group["config"] == {"optimizer.lr": 1e-5}
    assert group["metrics"]["val/accuracy"]["mean"] == pytest.approx(0.3)


def test_a_seed_that_ended_on_nan_is_shown_as_that(make_run, tp):
    for seed, last in enumerate((0.5, float("nan"))):
        make_run(f"r{seed}", config={"seed": seed}, accuracies=[0.1, last])
    assert "0.5, and NaN in 1" in tp("compare", "r0", "r1", "--group-by", "none").out
    for command in ("compare r0 r1", "job ls", "job status r1"):
        assert re.search(r"val/accuracy +(0.5 +)?NaN", tp(*command.split()).out), command
