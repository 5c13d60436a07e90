"""`tp job samples` and `tp.open_run`."""

import shutil

import pytest

import tp as package
from tests.lab.test_manual import blocks
from tp.runs.metrics import MetricsWriter, read_samples, sample_steps


@pytest.fixture(params=[False, True], ids=["plain", "compressed"])
def run(make_run, request):
    """In each of three steps, two prompts have three responses. From step 2 on, one of them begs."""
    made = make_run("r", config={"policy": {"lr": 0.5}}, accuracies=[0.1, 0.2, 0.3])
    for step in (1, 2, 3):
        rows = []
        for group, prompt in enumerate(("1+1?", "2+2?")):
            for i in range(3):
                begs = step > 1 and (group, i) == (1, 2)
                texts = {"prompt": prompt, "completion": "PLEASE \x1b[2J[b]" if begs else f"{step}.{group}.{i}"}
                figures = {"reward": 9 + step if begs else i, "correct": i == 1, "group": group, "group_size": 3}
                rows.append({"split": "train", "prompt_id": f"p{group}", **texts, **figures})
        MetricsWriter(made.dir).log_samples(step, rows, compressed=request.param)
    return made


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-n 2", [(3, 0), (3, 1)]),
        ("--sort reward -n 3", [(3, 12), (2, 11), (3, 2)]),
        ("--sort reward --reverse --step 1..2 -n 1", [(2, 0)]),
        ("--search please", [(2, 11), (3, 12)]),
        ("--where correct=false --where reward>=11", [(2, 11), (3, 12)]),
        ("--where completion!~. --reverse", [(3, 12), (2, 11)]),
        ("--prompt p1 --where reward=1.0", [(1, 1), (2, 1), (3, 1)]),
        ("--search please --group -n 1", [(2, 11), (2, 1), (2, 0)]),
    ],
)
def test_queries(run, tp, flags, expected):
    assert [
        (row["step"], row["reward"]) for row in tp("job", "samples", "r", *flags.split(), "--json").json()
    ] == expected


def test_a_group_stands_side_by_side_as_text(run, tp, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    out = tp("job", "samples", "r", "--search", "please", "--group").out
    assert any(all(text in line for text in ("PLEASE \\x1b[2J[b]", "2.1.1", "2.1.0")) for line in out.splitlines())
    assert "2 of 18 samples match, in steps 2 to 3" in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sort rewrd", "did you mean reward?"),
        ("--where reward", "is not a condition"),
        ("--where reward>high", "no number"),
        ("--step 7..9", "the nearest is 3"),
        ("--step last", "a range such as"),
    ],
)
def test_mistakes(run, tp, flags, words):
    code, _, err = tp("job", "samples", "r", *flags.split())
    assert code == 2
    assert words in err


def test_a_restart_forgets_compressed_samples_too(run):
    writer = MetricsWriter(run.dir)
    writer.log_samples(2, [{"split": "validation"}], compressed=True)
    writer.rewind(2)
    writer.forget_samples(2, "validation")
    assert sample_steps(run.dir) == [1, 2]
    assert [row["split"] for row in read_samples(run.dir, 2)] == ["train"] * 6


def test_a_copied_folder_opens_outside_any_lab(run, tp, tmp_path, monkeypatch):
    import pandas

    shutil.copytree(run.dir, tmp_path / "mail/theirs")
    monkeypatch.chdir(tmp_path / "mail")
    for command in ("job status", "job logs", "job metrics", "job samples", "job verify", "compare"):
        assert tp(*command.split(), "theirs").code == 0
    assert "name a run's own folder" in tp("job", "status", "../mail").err
    opened = package.open_run(tmp_path / "mail/theirs")
    assert (opened.state, opened.config, opened.warnings) == ("completed", {"policy": {"lr": 0.5}}, [])
    assert pandas.DataFrame(opened.metrics).set_index("step")["val/accuracy"].to_dict() == {1: 0.1, 2: 0.2, 3: 0.3}
    assert pandas.DataFrame(opened.samples).groupby("step").reward.max().tolist() == [2, 11, 12]


def test_the_manual(make_run, tp, capfd):
    run = make_run("r", config={"grpo": {"seed": 42}}, experiment="arithmetic-hacked")
    writer = MetricsWriter(run.dir)
    writer.log(1, {"train/accuracy": 0.25})
    figures = {"reward": 0, "reward/brief": 0, "correct": False, "extreme": "best", "length": 1}
    writer.log_samples(1, [{"split": "train", "prompt": "1+1?", "completion": "", **figures}])
    status, *searches = "".join(blocks("samples.md", "sh")).splitlines()
    assert tp(*status.split()[1:]).code == 0
    for line in searches:
        assert "(empty)" in tp(*line.split()[1:]).out
    exec(*blocks("samples.md", "python"))
    assert capfd.readouterr().out.startswith("42 0.25")


def test_numbers_that_are_kept_as_text(make_run, tp):
    MetricsWriter(make_run("r").dir).log_samples(1, [{"answer": text} for text in ("9", "100", "nan", "x", "21")])
    found = tp("job", "samples", "r", "--where", "answer>8", "--sort", "answer", "--json").json()
    assert [row["answer"] for row in found] == ["100", "21", "9"]
