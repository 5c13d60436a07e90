"""What other sites say and take. The private Slurm can't be made to, so stand-ins print Slurm's words."""

import os
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import yaml

from tp.cluster import patience, slurm
from tp.cluster.cards import card_memory_gib
from tp.cluster.detect import starter_profiles
from tp.cluster.profiles import find_profile
from tp.cluster.sbatch import forecast, sbatch
from tp.errors import InputError, JobError
from tp.inspection.profile import profile_doubts
from tp.launch.site_warnings import _disk_warnings
from tp.node.clock import JobClock
from tp.runs.log import logged_state
from tp.runs.run import AttemptFolder, Run

_POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
_TIMED_OUT = "Socket timed out on send/recv operation"


def script(tp, profile):
    code, out, err = tp("submit", "toy", "--profile", profile, "--dry-run")
    assert code == 0, err
    return out


def command(text):
    return shlex.split(text[text.index("exec ") :].replace("\\\n", ""))


def doubts(toy, name):
    return "\n".join(profile_doubts(find_profile(name, toy.root)))


def failing(*lines):
    return "".join(f"echo {shlex.quote(f'sbatch: error: {line}')} >&2\n" for line in lines) + "exit 1"


@pytest.fixture
def hub_variables(monkeypatch, tmp_path):
    """None is set, and those that tp sets go with the test."""
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN_PATH", "HF_TOKEN"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.mark.parametrize(
    ("before", "reason", "advice"),
    [
        (["QOSMaxWallDurationPerJobLimit"], _POLICY, "QOSMaxWallDurationPerJobLimit of the QOS.*shorter --time"),
        (["QOSMaxSubmitJobPerUserLimit"], _POLICY, "wait until some of your jobs have ended"),
        (["AssocGrpBillingMinutes"], _POLICY, "AssocGrpBillingMinutes of your account.*budget"),
        (["QOSMinGRES"], _POLICY, "ask for more"),
        (["QOSMaxGRESPerUser"], _POLICY, "fewer devices"),
        ([], _POLICY, "does not say which limit"),
        ([], "Invalid account or account/partition combination specified", "give --account"),
        (["Use --mem-per-cpu, not --mem"], "Unspecified error", "memory_option: mem-per-cpu"),
        (["Memory specification can not be satisfied"], "Requested node configuration is not available", "or none"),
        (["Do not specify a partition"], "Unspecified error", "partition: null"),
    ],
)
def test_a_refusal_names_its_cause(stand_in, before, reason, advice):
    stand_in("sbatch", failing(*before, f"Batch job submission failed: {reason}"))
    with pytest.raises(InputError, match=advice):
        sbatch("#!/bin/sh\n")


def test_a_job_that_did_not_arrive_is_sent_again(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr("tp.cluster.sbatch._BACKLOG", 0)
    monkeypatch.setattr(patience, "_FIRST_PAUSE", 0)
    stand_in("squeue", "echo '6|here|/home/me/another.sh'")
    stand_in("sbatch", f"mkdir {tmp_path}/once || exec echo Submitted batch job 7\n{failing(_TIMED_OUT)}")
    assert sbatch("#!/bin/sh\n") == "7"


def test_a_controller_that_is_down_has_queued_nothing(toy, tp, stand_in, monkeypatch):
    monkeypatch.setattr("tp.cluster.sbatch._PATIENCE", 0)
    stand_in("srun", "")
    stand_in("sbatch", failing("Batch job submission failed: Unable to contact slurm controller (connect failure)"))
    code, _, err = tp("submit", "toy", "--profile", "cpu")
    assert (code, toy.store.runs()) == (1, [])
    assert "try again when `squeue` works" in err


def test_a_busy_controller_is_no_forecast(stand_in):
    stand_in("sbatch", f"echo 'allocation failure: {_TIMED_OUT}' >&2; exit 1")
    assert forecast("#!/bin/sh\n").warnings == []


def test_only_a_busy_controller_is_asked_again(stand_in, tmp_path):
    stand_in("scontrol", f"echo >>{tmp_path}/calls; echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    with pytest.raises(JobError, match="Invalid job id"):
        patience.patiently(lambda: slurm.allocation("7"), lambda: True)
    assert (tmp_path / "calls").read_text() == "\n"


@pytest.mark.slow
def test_the_time_is_kept_while_slurm_is_silent(stand_in, tmp_path):
    stand_in("scontrol", "exec sleep 60")
    clock = JobClock("7", warning=20, folder=AttemptFolder(tmp_path))
    clock.set(slurm.Allocation("RUNNING", "None", limit=3600, left=11, preempted=False))
    looks = 1
    while not clock.calls_halt():
        looks += 1
    clock.close()
    assert time.monotonic() < clock.limit_at
    assert looks > 1


def test_a_limit_that_was_raised_puts_off_the_halt(stand_in, tmp_path):
    stand_in("scontrol", "echo JobState=RUNNING Reason=None RunTime=00:59:00 TimeLimit=02:00:00")
    clock = JobClock("7", warning=300, folder=AttemptFolder(tmp_path))
    clock.set(slurm.Allocation("RUNNING", "None", limit=3600, left=60, preempted=False))
    while clock.halt_at < time.monotonic():
        assert not clock.calls_halt()
    assert clock.limit_at - time.monotonic() > 3600


@pytest.mark.parametrize("signal", ["Terminated", "Killed"])
def test_a_cancel_as_slurm_25_05_logs_it(tmp_path, signal):
    note = f"*** JOB 75 ON node1 CANCELLED AT 2030-01-01T09:00:00 DUE to SIGNAL {signal} ***"
    Run(tmp_path).log.write_text(f"[2030-01-01T09:00:00.050] error: {note}\n")
    assert logged_state(Run(tmp_path)) == "CANCELLED"


@pytest.mark.parametrize(
    ("option", "lines"),
    [("mem-per-cpu", ["--mem-per-cpu=12800M"]), ("mem-per-gpu", ["--mem-per-gpu=102400M"]), ("none", [])],
)
def test_memory_is_asked_for_in_the_sites_way(toy, tp, option, lines):
    toy.profile("p", inherits="h200", memory_option=option)
    assert [word for word in script(tp, "p:4").split() if word.startswith("--mem")] == lines


@pytest.mark.parametrize(
    "keys", [{"memory_option": "mem-per-gpu"}, {"memory_option": "mem-per-cpu", "cpus_per_device": None}]
)
def test_a_memory_option_that_cannot_work_is_refused(toy, keys):
    with pytest.raises(InputError, match=r"p\.yaml: memory_option"):
        find_profile(toy.profile("p", inherits="cpu", **keys), toy.root)


def test_a_profile_takes_back_a_partition_and_the_request_for_gpus(toy, tp):
    toy.profile("site", inherits="h200", partition="gpu")
    text = script(tp, toy.profile("p", inherits="site", partition=None, gpu_option="none"))
    assert [word for word in text.split() if word.startswith(("--partition", "--gres", "--gpus", "--none"))] == []


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("nvidia_gh200_480gb", 96),
        ("nvidia_gh200_120gb", 96),
        ("nvidia_gh200_144g_hbm3e", 144),
        ("gh200", None),
        ("nvidia_h100_80gb_hbm3", 80),
        ("nvidia_h100_80gb_hbm3_3g.40gb", 40),
        ("gpu:1g.5gb", 5),
        ("h100_mig", None),
        ("gpu:a100", None),
        ("a100-80g", 80),
    ],
)
def test_what_a_name_tells_of_a_card(name, gib):
    assert card_memory_gib(name) == gib


def test_features_and_slices_in_detected_profiles():
    sinfo = """\
a|gpu*|up|infinite|gpu:a100:4|64|512000|ib,a100,a100_80gb,512gb
b|gpu*|up|infinite|gpu:a100:4|64|512000|ib,a100,a100_40gb
c|gpu*|up|infinite|gpu:4|64|512000|h100,ib
d|gpu*|up|infinite|gpu:h100_3g.40gb:4,gpu:h100_1g.10gb:12|64|512000|h100
e|whole|up|infinite|(null)|64|1|h200
"""
    found = {name: yaml.safe_load(text) for name, text in starter_profiles(sinfo).items()}
    keys = ("gres", "constraint", "device_memory_gib", "devices_per_node", "cpus_per_device")
    assert {name: tuple(map(site.get, keys)) for name, site in found.items() if name != "cpu"} == {
        "a100_80gb": ("gpu:a100", "a100_80gb", 80, 4, 16),
        "a100_40gb": ("gpu:a100", "a100_40gb", 40, 4, 16),
        "h100": ("gpu", "h100", 80, 4, 16),
        "h100_3g.40gb": ("gpu:h100_3g.40gb", None, 40, 1, 4),
        "h100_1g.10gb": ("gpu:h100_1g.10gb", None, 10, 1, 4),
        "h200": (None, "h200", 140, 1, None),
    }
    assert found["h200"]["gpu_option"] == "none"


def test_detect_asks_for_what_it_cannot_know(toy, tp, stand_in, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    rows = ["a|gpu*|up|infinite|gpu:a100:4|64|512000|(null)", "g|arm|up|infinite|gpu:nvidia_gh200_480gb:1|72|512000|"]
    stand_in("sinfo", "\n".join(f"echo '{row}'" for row in rows))
    out = tp("profiles", "detect").out
    assert "a100.yaml\n       to do: set device_memory_gib" in out
    assert "480gb.yaml\n       to do: these nodes are ARM" in out
    assert find_profile("nvidia_gh200_480gb", toy.root).site.device_memory_gib == 96


def test_several_slices_are_doubted(toy):
    toy.profile("p", gres="gpu:h100_3g.40gb", device_memory_gib=40)
    assert "use p:1" in doubts(toy, "p:2")
    assert doubts(toy, "p:1") == ""


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("lustre", "rw", "lfs quota"),
        ("nfs4", "rw", "quota -s"),
        ("xfs", "rw,usrquota", "quota -s"),
        ("xfs", "noquota", ""),
    ],
)
def test_free_space_is_not_taken_for_the_quota(toy, tp, monkeypatch, kind, options, words):
    mounts = [SimpleNamespace(mountpoint="/", fstype=name, opts=options) for name in ("autofs", kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**50))
    monkeypatch.setenv("PATH", "")
    (check,) = [check for check in tp("doctor", "--json").json() if check["name"] == "runs"]
    assert check["result"] == ("note" if words else "ok")
    assert words in check["detail"]
    large = SimpleNamespace(fit=SimpleNamespace(disk_bytes=lambda: 2**40))
    assert ["cannot see your quota" in line for line in _disk_warnings([large], toy.root)] == [True] * bool(words)


@pytest.mark.usefixtures("hub_variables")
def test_pyxis_is_told_which_variables_beat_the_images(toy, tp, tmp_path):
    toy.profile(
        "box",
        inherits="h100",
        container={"runtime": "pyxis", "image": "tp"},
        env={"NCCL_DEBUG": "INFO"},
        setup=["export PATH=/opt/bin:$PATH FI_PROVIDER=cxi"],
        srun=["--container-env=MINE"],
    )
    text = script(tp, "box")
    (option,) = [word for word in command(text) if word.startswith("--container-env=")]
    names = set(option.partition("=")[2].split(","))
    assert {"NCCL_DEBUG", "FI_PROVIDER", "MINE", "HF_HOME", "MASTER_ADDR"} <= names
    assert "PATH" not in names
    assert f"export HF_HOME={tmp_path}/home/.cache/huggingface\n" in text


@pytest.mark.parametrize(
    "keys", [{"srun": ["--environment=tp"]}, {"container": {"runtime": "apptainer", "image": "i"}}]
)
def test_the_supervisor_has_a_python_of_its_own(toy, tp, keys):
    toy.profile("p", inherits="h100", python="/in/python", supervisor_python="/arm/python", **keys)
    words = command(script(tp, "p"))
    assert (words[1], words[-5]) == ("/arm/python", "/in/python")
    assert doubts(toy, "p") == "its supervisor_python, /arm/python, is no program here"


@pytest.mark.usefixtures("hub_variables")
def test_another_cache_does_not_hide_the_token(toy, tp, tmp_path):
    (token := tmp_path / "home/.cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text("made-up")
    script(tp, toy.profile("p", inherits="cpu", env={"HF_HOME": str(tmp_path / "scratch")}))
    ask = "from huggingface_hub import constants, get_token; print(constants.HF_HOME, get_token())"
    assert subprocess.check_output([sys.executable, "-c", ask], text=True) == f"{tmp_path}/scratch made-up\n"


@pytest.mark.usefixtures("hub_variables")
@pytest.mark.parametrize(
    ("setup", "home"),
    [
        (["module load cuda", "export HF_HOME=$WORK/hf  # fast"], "/work/hf"),
        (['BASE="${SCRATCH:-/big}/a b"\nexport X=1 HF_HOME="$BASE/hf"'], "/big/a b/hf"),
        (["export HF_HOME=/first", "export HF_HOME=/second"], "/second"),
        (["export HF_HOME=$SLURM_TMPDIR/hf"], None),
        (["export HF_HOME=$(touch ran)/hf"], None),
        (["WORK=`touch ran`", "export HF_HOME=$WORK/hf"], None),
        (["if [ -d /a ]; then", "export HF_HOME=/a", "fi"], None),
    ],
)
def test_downloads_follow_the_setup_or_say_that_they_cannot(toy, tp, monkeypatch, setup, home):
    monkeypatch.setenv("WORK", "/work")
    monkeypatch.delenv("SCRATCH", raising=False)
    script(tp, toy.profile("p", inherits="cpu", setup=setup))
    assert os.environ.get("HF_HOME") == home
    assert ("set HF_HOME in its env" in doubts(toy, "p")) == (home is None)
    assert not (toy.root / "ran").exists()


@pytest.mark.usefixtures("hub_variables")
def test_a_cache_that_a_sourced_script_sets_is_doubted(toy, tmp_path):
    (tmp_path / "site.sh").write_text("export HF_HOME=/scratch/hf\n")
    toy.profile("p", inherits="cpu", setup=[f"source {tmp_path}/site.sh"])
    assert "set HF_HOME in its env" in doubts(toy, "p")
    assert doubts(toy, toy.profile("q", inherits="p", env={"HF_HOME": "/scratch/hf"})) == ""
