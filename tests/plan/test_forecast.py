"""What `tp plan` expects a run to cost, and how a range of sizes is chosen from."""

import json
import shlex
import shutil
import subprocess
from datetime import datetime, timedelta

import pytest

from tests.fixtures.toy import until
from tests.lab.test_manual import blocks
from tests.support.jobs import write_rows
from tp.runs.forecast import RunForecast
from tp.runs.metrics import MetricsWriter
from tp.runs.records import Attempt, History
from tp.runs.run import Run

CONFIG = {
    "policy": {"model_name": "Qwen/Qwen3-8B", "max_total_sequence_length": 8192},
    "data": {"train": {"data_path": "rows.jsonl"}},
    "grpo": {"num_prompts_per_step": 32, "num_generations_per_prompt": 8, "max_num_epochs": 100},
}


@pytest.fixture
def planned(tp, lab, experiment, stand_in):
    stand_in("sbatch", "exit 1")  # another test's cluster may be up
    write_rows(lab.root / "rows.jsonl", [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(320)])
    experiment().config_file.write_text(json.dumps(CONFIG))
    return lambda profile, *flags: tp("plan", "x", "--profile", profile, *flags, "--json").json()


def test_the_json_has_the_steps_and_each_ranges_ends(planned):
    forecast = planned("h200:16")["forecast"]
    assert forecast["steps"] == 1000
    assert isinstance(forecast["steps"], int)
    for name in ("step_s", "hours", "gpu_hours"):
        middle = forecast["expected"][name]
        assert forecast[name] == pytest.approx([middle / 1.7, middle * 1.7])


def test_the_ranges_follow_from_one_another(planned, tp):
    plan = planned("h200:16", "--time", "2h")
    forecast = plan["forecast"]
    expected = forecast["expected"]
    hours = expected["hours"]
    assert forecast["steps_range"] == [1000, 1000]
    assert 1 < hours * 3600 / (1000 * expected["step_s"]) < 1.1
    assert expected["gpu_hours"] == pytest.approx(16 * hours)
    assert hours / 2 - 1 <= expected["requeues"] <= hours / 1.8
    assert forecast["disk_gib"][1] == pytest.approx(5 * plan["checkpoint_gib"], rel=1e-4)
    assert "give --response-tokens" in tp("plan", "x", "--profile", "h200:16").out


@pytest.mark.parametrize("setting", ["grpo.seed=1", "grpo.use_dynamic_sampling=true", "grpo.samples_to_log=all"])
def test_the_high_end_is_at_most_three_times_the_low(planned, setting):
    forecast = planned("h200:8", "-s", setting)["forecast"]
    for name in ("steps", "step_s", "hours", "gpu_hours", "disk_gib"):
        low, high = forecast["steps_range" if name == "steps" else name]
        assert low <= forecast["expected"][name] <= high <= 3 * low


def test_longer_responses_and_slower_cards_take_longer(planned, tp):
    def seconds(profile, tokens):
        return planned(profile, "--response-tokens", tokens)["forecast"]["expected"]["step_s"]

    assert 4 * seconds("h200:16", 500) < seconds("h200:16", 4000) < seconds("h100:16", 4000)
    assert "no response has over 8192" in tp("plan", "x", "--profile", "h200:8", "--response-tokens", 9000).err


def test_a_like_run_calibrates_it_and_status_sets_both_side_by_side(tiny_grpo, tp, stand_in):
    stand_in("sbatch", "echo Submitted batch job 7")
    tiny_grpo(grpo={"max_num_steps": 4})
    run = tiny_grpo.submit("--profile", "cpu:1")
    attempt = Attempt(launch=0, started=0, ended=200, nodes="n", outcome="completed")
    History(attempts=(attempt,)).write(run.dir / "history.json")
    for step, seconds in enumerate((60, 29, 31, 30), 1):
        metrics = {"perf/step_s": seconds, "perf/sample_s": 20, "train/response_length": 7}
        MetricsWriter(run.dir).log(step, metrics)

    def forecast(*flags):
        return tp("plan", "tiny", "--json", "--profile", *flags).json()["forecast"]

    again = forecast("cpu:1")
    assert (again["calibrated_by"], again["step"]["response_tokens"]) == (run.id, 7)
    assert again["step_s"] == pytest.approx([24, 37.5])
    assert again["expected"]["step_s"] == pytest.approx(30)
    assert 30 < forecast("cpu:1", "-s", "grpo.num_prompts_per_step=6")["expected"]["step_s"] <= 60
    assert forecast("local:1")["calibrated_by"] is None
    assert isinstance(Run(run.dir).launch.forecast, RunForecast)
    assert "measured 30s" in tp("job", "status", "tiny").out
    status = tp("job", "status", "tiny", "--json").json()
    assert status["measured"].keys() == status["forecast"]["expected"].keys()


def test_a_range_weighs_the_wait_against_the_speed(planned, stand_in):
    def slurm_starts_large_jobs_in(hours):
        now, later = (f"{datetime.now() + timedelta(hours=wait):%Y-%m-%dT%H:%M:%S}" for wait in (0, hours))
        script = f'grep -qE "nodes=[12]$" "${{@: -1}}" && at={now} || at={later}; echo "Job 1 to start at $at" >&2'
        stand_in("sbatch", script)
        return planned("h200:1..32")

    idle, busy = slurm_starts_large_jobs_in(0), slurm_starts_large_jobs_in(24)
    assert [size["profile"].partition(":")[2] for size in idle["sizes"]] == ["1", "2", "4", "8", "16", "24", "32"]
    assert "the smallest that fits" in idle["sizes"][0]["obstacle"]
    assert (idle["chosen"], busy["chosen"]) == ("h200:32", "h200:16")
    assert idle["pool"]["profile"].startswith("train=h200:")


def test_a_range_needs_no_slurm(planned, tp, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/env").symlink_to(shutil.which("env"))
    with monkeypatch.context() as patch:  # undone before the stand-in's own change of PATH
        patch.setenv("PATH", str(tmp_path / "bin"))
        assert [size["wait_seconds"] for size in planned("h200:8..16")["sizes"]] == [None, None]
        assert "sbatch is not on PATH" in tp("submit", "x", "--profile", "h200:8..16").err


def test_an_asynchronous_run_gets_the_best_split(planned):
    asynchronous = ("-s", "grpo.async_grpo.enabled=true")
    [size] = planned("h200:32..32", *asynchronous)["sizes"]
    splits = [f"train=h200:{32 - pool},rollout=h200:{pool}" for pool in (8, 16, 24)]
    seconds = {split: planned(split, *asynchronous)["forecast"]["expected"]["step_s"] for split in splits}
    assert size["profile"] == min(seconds, key=seconds.get)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("plan x --profile h200:64..8", "upwards"),
        ("plan x --profile h200:9..15", "takes them whole"),
        ("plan x --profile h200:8..16 --verify", "one size"),
        ("sweep x --profile h200:8..16 -g grpo.seed=1,2", "is for `tp plan` and `tp submit`"),
    ],
)
def test_a_wrong_range(planned, tp, arguments, words):
    assert words in tp(*arguments.split()).err


@pytest.mark.slow
@pytest.mark.slurm
def test_on_a_busy_slurm_submit_takes_the_size_that_can_start_now(slurm, lab, tiny_grpo, tp):
    (lab.root / "profiles/small.yaml").write_text("{inherits: cpu, devices_per_node: 1, memory_per_device: 3G}")
    tiny_grpo(grpo={"max_num_steps": 300, "max_num_epochs": 100})
    assert tp("plan", "tiny", "--profile", "small:1..2", "--json").json()["chosen"] == "small:2"
    hog = ["sbatch", "--parsable", "--exclusive", "--nodes=1", "--time=10:00:00", "--output=/dev/null"]
    job = subprocess.check_output([*hog, "--wrap", "sleep 300"], text=True).strip()
    try:
        until(lambda: "RUNNING" in subprocess.check_output(["squeue", "-j", job, "-o", "%T"], text=True))
        code, out, err = tp("submit", "tiny", "--profile", "small:1..2", "--json")
        run = Run(lab.runs / json.loads(out)["run"])
        assert (code, run.launch.profile) == (0, "small:1")
        assert "small:1 should finish first: it starts now" in err
        assert "rank-hours" in err
        until(lambda: run.history().attempts)
        tp("job", "stop", "--now", run.id)
    finally:
        subprocess.run(["scancel", job], check=True)


def test_the_manual(tp, experiment, stand_in):
    stand_in("sbatch", f'echo "Job 1 to start at {datetime.now():%Y-%m-%dT%H:%M:%S}" >&2')
    experiment(name="my-grpo")
    for line in "".join(blocks("forecast.md", "sh")).splitlines():
        assert tp(*shlex.split(line, comments=True)[1:]).code == 0
    [example] = blocks("forecast.md", "console")
    command, _, shown = example.partition("\n")
    assert tp(*shlex.split(command)[2:]).out.startswith(shown.removesuffix("…\n"))


def test_a_near_tie_goes_to_the_smaller_size(planned):
    tiny = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "-s", "grpo.max_num_steps=1", "--response-tokens", 5)
    assert planned("h200:8..64", *tiny)["chosen"] == "h200:8"


def test_a_time_limit_that_leaves_no_time_gives_no_hours(planned):
    forecast = planned("h200:8", "--time", "2m")["forecast"]
    assert (forecast["hours"], forecast["assumptions"][-1].endswith("raise --time.")) == (None, True)
