import io

import pytest

from tp.runs.checkpoints import Checkpoints
from tp.runs.records import SweepRecord


def save(run, step, accuracy):
    checkpoints = Checkpoints(run.dir)
    checkpoints.draft(step).mkdir(parents=True)
    ranking = {"metric": "val/accuracy", "higher_is_better": True}
    checkpoints.publish(step, {"val/accuracy": accuracy}, {"ranking": ranking})


def test_naming_a_run(make_run, tp):
    assert "start one with `tp submit`" in tp("job", "status", "toy").err
    for name in ("toy-20", "toy-10", "toy-11"):
        make_run(name)
    named = {name: tp("job", "status", name, "--json").json()["run"] for name in ("toy", "toy-2", "runs/toy-10/")}
    assert named == {"toy": "toy-11", "toy-2": "toy-20", "runs/toy-10/": "toy-10"}
    for name, words in [("toy-1", "the start of 2 ids"), ("tyo", "did you mean toy?"), ("", "empty"), ("..", "no run")]:
        code, _, err = tp("job", "logs", name)
        assert code == 2 and words in err


def test_a_record_from_a_newer_tp(make_run, tp):
    run = make_run("r")
    run.save(run.record.but(format=2))
    assert "upgrade tp" in tp("job", "metrics", "r").err


def test_metrics_as_curves_and_as_a_table(make_run, tp):
    make_run("r", accuracies=[0.1] * 150 + [0.97] + [0.1] * 150)
    out = tp("job", "metrics", "r", "-k", "val/*", "-n", "1").out
    assert "0.97┤" in out and "train/loss" not in out and out.endswith("step  val/accuracy\n301   0.1\n")
    assert tp("job", "metrics", "r", "-k", "train/loss", "--json").json()[1] == {"step": 2, "train/loss": 0.5}
    assert "did you mean train/loss?" in tp("job", "metrics", "r", "-k", "train/los").err


def test_compare_shows_only_what_differs(make_run, tp):
    make_run("a", config={"same": 1, "o": {"lr": 1.00001e-5}, "rewards": [{"weight": 1}]}, accuracies=[0.1, 0.2])
    make_run("b", config={"same": 1, "o": {"lr": 1.00002e-5}, "rewards": [{"weight": 2}]}, accuracies=[0.1, 0.4])
    rows = [line.split() for line in tp("compare", "a", "b", "--plot").out.splitlines()]
    assert ["o.lr", "1.00001e-05", "1.00002e-05"] in rows and ["rewards.0.weight", "1", "2"] in rows
    assert ["val/accuracy", "0.2", "0.4"] in rows and ["•", "a", "x", "b"] in rows
    assert not any("same" in row for row in rows)


@pytest.mark.parametrize(("maximize", "order"), [(True, "bac"), (False, "abc")])
def test_a_sweep_is_ranked(make_run, tp, maximize, order):
    for name, values in {"a": [0.2], "b": [0.4], "c": []}.items():
        run = make_run(f"s-{name}", sweep="s", maximize=maximize, config={"k": name}, accuracies=values)
    run.home.mkdir(parents=True)
    SweepRecord(runs=("s-a", "s-b", "s-c")).write(run.home / "sweep.json")
    assert [line.split()[-1] for line in tp("compare", "s").out.splitlines()] == ["k", *order]
    assert "is a sweep" in tp("job", "logs", "s").err
    assert tp("job", "clean", "s-a", "-y").code == 0 and run.home.exists()
    assert tp("job", "clean", "s", "-y").code == 0 and not run.home.exists()


def test_clean_shows_and_asks(toy, make_run, tp, monkeypatch):
    make_run("good"), make_run("empty", "failed"), save(make_run("resumable", "failed"), 1, 0.5)
    for answer, code in (("n\n", 0), ("", 2), ("y\n", 0)):
        assert len(toy.store.runs()) == 3
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        result = tp("job", "clean")
        assert result.code == code and "runs/empty " in result.out and "resumable" not in result.out
    assert [run.id for run in toy.store.runs()] == ["good", "resumable"]


def test_clean_leaves_what_may_not_be_a_run(toy, make_run, tp):
    (make_run("foreign").dir / "run.json").write_text("{}")
    (toy.root / "run.json").write_text("{}")
    assert tp("job", "clean", "--state", "failed", "--yes").out == "Nothing to delete.\n"
    assert [tp("job", "clean", name, "--yes").code for name in ("..", "./", "foreign")] == [2, 2, 0]
    assert (toy.root / "run.json").exists() and not toy.store.runs()


@pytest.mark.parametrize(
    ("metric", "logged", "warned"),
    [("val/acuracy", "val/accuracy", True), ("val/accuracy", "val/accuracy", False), ("val/loss", "train/loss", False)],
)
def test_a_misspelt_ranking_metric_is_named_in_the_log(tmp_path, capsys, metric, logged, warned):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.draft(1).mkdir(parents=True)
    checkpoints.publish(1, {logged: 0.5}, {"ranking": {"metric": metric}})
    out = capsys.readouterr().out
    assert "did you mean val/accuracy?" in out if warned else not out


def test_clean_keeps_the_best_and_the_latest_checkpoint(make_run, tp):
    run = make_run("r")
    for step, accuracy in enumerate([0.1, 0.9, 0.2, 0.3], 1):
        save(run, step, accuracy)
    Checkpoints(run.dir).draft(5).mkdir()
    assert tp("job", "clean", "--checkpoints", "--dry-run").out.count("checkpoint ") == 3
    assert tp("job", "clean", "--checkpoints", "--yes").code == 0
    assert sorted(path.name for path in (run.dir / "checkpoints").iterdir()) == ["step_2", "step_4"]
