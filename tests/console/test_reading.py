"""The console agrees with `tp.runs`, and reads only what has changed."""

import builtins
import io
import random
import threading

import numpy as np
import pytest

from tests.fixtures.toy import until
from tp.console import index
from tp.console.curves import POINTS, Curve, Curves
from tp.runs.evaluations import EvaluationRecord, write_evaluation
from tp.runs.files import append_lines, replace
from tp.runs.metrics import MetricsWriter, read_metrics
from tp.runs.status import Status


@pytest.fixture
def opened(site, monkeypatch):
    """The files of runs that have been opened."""
    names, real = [], io.open

    def spy(file, *arguments, **options):
        if str(file).startswith(str(site.folder)):
            names.append(str(file).removeprefix(f"{site.folder}/"))
        return real(file, *arguments, **options)

    monkeypatch.setattr(io, "open", spy)
    monkeypatch.setattr(builtins, "open", spy)
    return names


def test_a_refresh_reads_and_sends_only_what_changed(site, opened):
    runs = [site.add(f"run-{number}", config={"seed": number}, metrics={"train/loss": [1]}) for number in range(5)]
    first = site.get("/api/runs").json
    assert len(first["rows"]) == 5
    opened.clear()
    assert site.get(f"/api/runs?since={first['version']}").json["rows"] == opened == []
    MetricsWriter(runs[2].dir).log(2, {"train/loss": 0.5})
    opened.clear()
    news = site.get(f"/api/runs?since={first['version']}").json
    assert ([row["id"] for row in news["rows"]], news["columns"]) == (["run-2"], None)
    assert opened == ["run-2/progress.json"]


def test_a_runs_page_reads_nothing_twice(site, opened):
    run = site.add("ant", metrics={"train/loss": [1, 2]})
    run.log.write_text("hello")
    MetricsWriter(run.dir).log_samples(1, [{"completion": "x"}])
    parts = [f"/runs/ant/{part}" for part in ("head", "restarts", "phases", "samples", "log", "config")]
    tags = {address: site.get(address).headers["ETag"] for address in (*parts, "/api/curves?run=ant&metric=train/loss")}
    opened.clear()
    assert {site.get(address, **{"If-None-Match": tag}).status_code for address, tag in tags.items()} == {304}
    assert opened == []
    with (run.dir / "metrics.jsonl").open("r+") as file:  # spoils what has been read, which a second reading would show
        file.write("spoilt")
    append_lines(run.dir / "metrics.jsonl", [{"step": 3, "train/loss": 3}])
    assert site.get("/api/curves?run=ant&metric=train/loss").json["curves"]["train/loss"]["ant"]["y"] == [1, 2, 3]


@pytest.mark.parametrize("seed", range(5))
def test_curves_agree_with_the_plain_reader_wherever_the_file_is_cut(tmp_path, seed):
    rng, whole, file = random.Random(seed), tmp_path / "whole", tmp_path / "metrics.jsonl"
    for step in (rng.randrange(30) for _ in range(200)):
        values = {name: rng.choice([rng.random(), 3, None]) for name in rng.sample(["a", "b", "é"], rng.randint(0, 3))}
        append_lines(whole, [{"rewind": step} if rng.random() < 0.05 else {"step": step, **values}])
        if rng.random() < 0.05:
            whole.write_bytes(whole.read_bytes()[:-5])  # a writer was killed
    append_lines(whole, [{"step": 0}])
    curves, rest = Curves(file), io.BytesIO(whole.read_bytes())
    with file.open("wb", buffering=0) as growing:
        while growing.write(rest.read(rng.randint(1, 300))):
            curves.refresh().curve("a")
    for name in ("a", "b", "é"):
        expected = [(row["step"], row[name]) for row in read_metrics(tmp_path) if row.get(name) is not None]
        assert list(zip(*curves.curve(name)[:2], strict=True)) == expected
    replace(file, '{"step": 1, "c": 2}\n')
    assert curves.refresh().names() == {"c"}


def test_thinning_keeps_a_spike_of_one_step():
    values = np.ones(100_000)
    values[54_321] = 99
    thin = Curve(np.arange(100_000.0), values).thinned()
    assert len(thin["x"]) <= POINTS
    assert (max(thin["high"]), min(thin["low"]), thin["x"][-1], thin["last"]) == (99, 1, 99_999, 1)


def test_evaluations_join_the_metrics(site):
    run = site.add("ant", metrics={"train/loss": [1]})
    site.get("/api/runs")
    write_evaluation(run.dir, "a", EvaluationRecord(step=20, metrics={"eval/accuracy": 0.9}))
    write_evaluation(run.dir, "b", EvaluationRecord(step=10, metrics={"eval/accuracy": 0.4}))
    matrix = site.get("/api/runs").json
    assert matrix["rows"][0]["cells"][matrix["columns"].index("metric:eval/accuracy")] == 0.9
    curve = site.get("/api/curves?run=ant&metric=eval/accuracy").json["curves"]["eval/accuracy"]["ant"]
    assert (curve["x"], curve["y"]) == ([10, 20], [0.4, 0.9])


def test_a_damaged_run_is_one_marked_row_until_it_is_mended(site):
    site.add("sound")
    (site.folder / "notes.txt").write_text("no run")
    (site.add("headless").dir / "run.json").unlink()
    text = (config := site.add("torn").dir / "config.json").read_text()
    config.write_text(text[:5])
    rows = {row["id"]: row for row in site.get("/api/runs").json["rows"]}
    assert {name: row["status"] for name, row in rows.items()} == {
        "sound": "completed",
        "headless": "damaged",
        "torn": "damaged",
    }
    assert "config.json; restore it" in rows["torn"]["reason"]
    config.write_text(text)
    assert [row["id"] for row in site.get("/api/runs").json["rows"] if row["status"] == "damaged"] == ["headless"]


def test_a_slow_slurm_holds_up_no_page_and_is_asked_once(site, monkeypatch):
    questions, answer = [], threading.Event()

    def statuses(runs):
        questions.append([run.id for run in runs])
        answer.wait(60)
        return [Status("failed", "a node failed under it")]

    monkeypatch.setattr(index, "statuses", statuses)
    site.add("ended")
    site.add("open", None)
    assert "as far as its records tell" in site.get("/runs/open/head").text
    answer.set()
    until(lambda: "a node failed under it" in site.get("/runs/open/head").text)
    site.get("/api/runs")
    assert questions == [["open"]]


def test_a_folder_is_served_without_a_lab(site, tmp_path):
    from tp.cli.console import _served

    run = site.add("theirs")
    assert [_served(folder)[0] for folder in (run.dir, site.folder, tmp_path)] == [site.folder] * 3
