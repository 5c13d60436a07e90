"""custom/custom, and `tp.report`."""

import json
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests.fixtures.python import Python, finished
from tests.fixtures.toy import until
from tp import report
from tp.config.schema import Context
from tp.runs.job import Job
from tp.runs.metrics import read_metrics
from tp.runs.relay import Relay
from tp.runs.run import Run
from tp.runs.status import status

PAGE = (Path(__file__).parents[2] / "docs/custom.md").read_text()


@pytest.fixture
def script(lab, tp):
    assert tp("new", "x", "--method", "custom/custom").code == 0
    (lab.root / "profiles/two.yaml").write_text("inherits: cpu\ndevices_per_node: 2\n")
    (lab.root / "profiles/here.yaml").write_text("inherits: local\ndevice: cpu\n")
    return lab.root / "experiments/x/train.sh"


@pytest.fixture
def reported(tmp_path, monkeypatch):
    """This process is a custom job's script. The function gives the run's metrics."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TUNEPLANE_NODE_RANK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TUNEPLANE_REPORT_FILE", str(tmp_path / "reported.jsonl"))
    relay = Relay(Job(config=None, context=Context(tmp_path, tmp_path), dir=tmp_path), tmp_path / "reported.jsonl")
    return lambda: relay.poll() or read_metrics(tmp_path)


def test_steps_count_on_and_merge(reported, tmp_path):
    report.init({"lr": 1}, project="other", total_steps=9)
    report.log({"a": 1})
    report.log({"a": 2, "train": {"loss": float("nan")}}, step=5)
    with (tmp_path / "reported.jsonl").open("a") as file:
        file.write('{"step": 6, "da')
    report.log({"b": True, "step": 5})
    report.log({"a": "3.5", "text": "words", "none": None, "rewind": 0})
    report.finish()
    assert reported() == [
        {"step": 1, "a": 1},
        {"step": 5, "a": 2, "train/loss": None, "b": 1},
        {"step": 6, "a": 3.5, "rewind_": 0},
    ]
    assert Run(tmp_path).progress().total == 9


def test_it_never_raises(reported, monkeypatch, tmp_path):
    for arguments in ((), (None,), ([1],), ({"a": 1}, "x"), ({"a": 1}, 1, 2), ({"a": 1}, float("inf"))):
        report.log(*arguments)
    assert reported() == []
    monkeypatch.setenv("TUNEPLANE_REPORT_FILE", str(tmp_path / "no/folder"))
    assert (report.init(total_steps=1), report.log({"a": 1}), report.finish()) == (None, None, None)


@pytest.mark.parametrize(
    ("env", "writes"),
    [
        ({"TUNEPLANE_NODE_RANK": 0}, True),
        ({"TUNEPLANE_NODE_RANK": 1}, False),
        ({"LOCAL_RANK": 1}, False),
        ({"RANK": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, False),
        ({"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "TUNEPLANE_NODE_RANK": 1}, True),
        ({"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TUNEPLANE_NODE_RANK": 1}, False),
    ],
)
def test_one_rank_writes(reported, monkeypatch, env, writes):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    report.log({"a": 1})
    assert bool(reported()) == writes


def test_outside_a_job_it_does_nothing_and_imports_nothing(tmp_path):
    program = "import sys; from tp import report; report.init(); report.log({'a': 1}); report.finish();"
    program += "print([name for name in sys.modules if name.startswith(('tp.', 'torch', 'pydantic'))], end='')"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("['tp.report']", "", [])


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "there is no"), (b"echo a\r\n", "dos2unix"), (b"\nexport T=hf_" + b"a" * 34, "train.sh:2: looks like")],
)
def test_a_script_that_cannot_run_stops_on_the_login_node(tp, script, content, complaint):
    script.write_bytes(content) if content else script.unlink()
    code, _, err = tp("validate", "x")
    assert code == 2 and complaint in err


@pytest.mark.slow
@pytest.mark.slurm
def test_two_nodes_show_one_curve_from_a_python_without_tp(tp, lab, script, slurm, tmp_path):
    bare = Python(tmp_path / "bare", bare=True)
    script.with_name("train.py").write_text(re.search("```python\n(.*?)```", PAGE, re.S)[1])
    script.write_text(
        dedent(f"""\
        set -e
        env -0 > "$TUNEPLANE_OUT_DIR/env.$TUNEPLANE_NODE_RANK"
        echo "hello from $SLURMD_NODENAME"
        {bare.path} train.py
        {bare.path} -c 'import starforge.report; starforge.report.log({{"old": 7}})'
        {sys.executable} -m tp --version
        """)
    )
    flags = ["-s", "steps=3", "-s", "optimizer.lr=2e-5", "--model", "a b;$(c)"]
    folder = finished(tp("submit", "x", "--profile", "two:4", *flags, "--wait", "--json"))
    curve = [{"step": step, "train/loss": 1 / step} for step in (1, 2, 3)]
    assert tp("job", "metrics", "x", "--json").json() == [*curve, {"step": 4, "old": 7}]
    assert sorted(re.findall("hello from (.*)", tp("job", "logs", "x").out)) == ["node1", "node2"]

    files = sorted((folder / "output").iterdir())
    first, second = (dict(entry.split("=", 1) for entry in file.read_text().split("\0")[:-1]) for file in files)
    assert {name for name in first if name.startswith("TUNEPLANE_")} == set(re.findall(r"`(TUNEPLANE_\w+)`", PAGE))
    same = ("CLUSTER_NUM_NODES", "CLUSTER_GPUS_PER_NODE", "MODEL", "MASTER_ADDR", "MASTER_PORT")
    values = [first[f"TUNEPLANE_{name}"] for name in same]
    assert values == [second[f"TUNEPLANE_{name}"] for name in same] and values[:3] == ["2", "2", "a b;$(c)"]
    assert json.loads(Path(second["TUNEPLANE_CONFIG"]).read_text())["optimizer"] == {"lr": 2e-5}
    assert "RANK" not in first and first["SLURM_CPUS_PER_TASK"] == "4"


@pytest.mark.slow
def test_the_new_experiments_script_runs_once_on_a_machine(tp, script):
    folder = finished(tp("submit", "x", "--profile", "here:2", "--wait", "--json"))
    assert len(read_metrics(folder)) == 10 and Run(folder).log.read_text().count("node 0 of 1, with 2") == 1


@pytest.mark.slow
def test_a_failure_is_the_jobs_and_leaves_no_process(tp, lab, script):
    script.write_text('setsid sleep 600 & echo $! > "$TUNEPLANE_OUT_DIR/pid"; exit 7\n')
    assert tp("submit", "x", "--profile", "here:1", "--wait").code == 1
    assert "train.sh exited with status 7" in tp("job", "status", "x", "--json").json()["reason"]
    assert not psutil.pid_exists(int(next(lab.runs.glob("x-*/output/pid")).read_text()))


@pytest.mark.slow
@pytest.mark.slurm
def test_before_a_time_out_the_script_may_save_and_then_runs_again(tp, lab, script, slurm):
    script.write_text(
        dedent("""\
        cd "$TUNEPLANE_OUT_DIR"
        [ -e saved ] && exit 0
        bash -c 'trap "sleep 3; touch saved; exit" TERM; touch started; while :; do sleep 0.1; done'
        echo not reached
        """)
    )
    submitted = tp("submit", "x", "--profile", "two:1", "--json").json()
    run = Run(Path(submitted["dir"]))
    try:
        until((run.dir / "output/started").exists)
        subprocess.run(["scancel", "--batch", "--signal=USR2", str(submitted["job"])], check=True)
        until(lambda: not status(Run(run.dir)).active)
    finally:
        tp("job", "stop", run.id, "--now")
    assert [attempt.outcome for attempt in run.history().attempts] == ["requeued", "completed"]
