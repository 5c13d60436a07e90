import os
import shlex
import sys
from pathlib import Path

import pytest

from tp.errors import InputError


def script(tp, profile, *flags):
    code, out, err = tp("submit", "toy", "--profile", profile, "--dry-run", *flags)
    assert code == 0, err
    return out


def test_the_script_for_two_nodes(toy, tp, monkeypatch):
    monkeypatch.setattr("tp.runs.store.time.strftime", lambda _: "now")
    toy.profile("h200", inherits="h200", qos="high", setup=["module load cuda"], env={"NCCL_DEBUG": "a b"})
    run, python = toy.root / "runs/toy-now", sys.executable
    assert (
        script(tp, "h200:16", "--time", "90m", "--account", "lab")
        == f"""\
#!/bin/bash
#SBATCH --job-name=toy-now
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:h200:8
#SBATCH --cpus-per-task=8
#SBATCH --mem=819200M
#SBATCH --time=01:30:00
#SBATCH --account=lab
#SBATCH --qos=high
#SBATCH --output={run}/job.log
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@300
#SBATCH --requeue

set -e
# Slurm's warning would end a shell that has no trap for it.
trap : USR2
module load cuda
export NCCL_DEBUG='a b'
export TUNEPLANE_CLUSTER_NUM_NODES=2
export TUNEPLANE_CLUSTER_GPUS_PER_NODE=8

run={run}
exec {python} -P -m tp.node.supervisor "$run" \\
    srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task=8 {python} -P -m tp.node.rank "$run"
"""
    )
    assert not toy.store.dir.exists()


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_only_the_ranks_enter_a_container(toy, tp, runtime):
    container = {"runtime": runtime, "image": "/my images/tp.sif", "mounts": ["/data"]}
    toy.profile("box", inherits="h100", gpu_option="gpus-per-node", python="/opt/python", container=container)
    text = script(tp, "box:4")
    words = shlex.split(text[text.index("exec ") :].replace("\\\n", ""))
    assert "#SBATCH --gpus-per-node=h100:4\n" in text and words[1] == sys.executable and words[-5] == "/opt/python"
    assert {"pyxis": "--container-image=/my images/tp.sif", "apptainer": "/my images/tp.sif"}[runtime] in words
    assert any(f"{toy.root}:{toy.root}," in word and word.endswith("/data:/data") for word in words)


def test_a_lab_overrides_the_template(toy, tp):
    (template := toy.root / "sbatch_templates/job.sbatch.j2").parent.mkdir()
    template.write_text("#!/bin/sh\n# {{ profile.nodes }} nodes\n")
    assert script(tp, "h200:16") == "#!/bin/sh\n# 2 nodes\n"
    template.write_text("#!/bin/sh\n{{ nodez }}\n")
    code, _, err = tp("submit", "toy", "--profile", "h200")
    assert code == 2 and "'nodez' is undefined" in err and not toy.store.dir.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "say where to run"),
        (["--profile", "cpu", "--account", "a\n#SBATCH --hold"], "--account: "),
        (["--profile", "cpu", "--partition", ""], "--partition: "),
        (["--profile", "cpu", "--time", "0"], "--time: "),
        (["--profile", "local", "--time", "1h"], "--time is for Slurm"),
        (["--profile", "cpu", "--after", "x"], "there is no run x"),
        (["--profile", "cpu", "-s", "rate=0"], "out of range"),
    ],
)
def test_bad_flags_create_nothing(toy, tp, flags, words):
    code, out, err = tp("submit", "toy", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1) and words in err
    assert not toy.store.dir.exists()


@pytest.mark.parametrize("name", ["a\nb", "a\\b"])
def test_a_path_that_slurm_cannot_take_is_refused(toy, tp, monkeypatch, name):
    monkeypatch.setenv("TP_RUNS_DIR", name)
    assert "set TP_RUNS_DIR" in tp("submit", "toy", "--profile", "cpu").err


def test_downloads_come_before_the_queue_and_go_to_the_profiles_cache(toy, tp, monkeypatch):
    def fetch(section, context):
        raise InputError(f"cannot download to {os.environ['HF_HOME']}")

    monkeypatch.setenv("HF_HOME", "/home/cache")
    monkeypatch.setattr("toy_method.ToyConfig.fetch", fetch)
    toy.profile("p", inherits="local", env={"HF_HOME": "/scratch/cache"})
    assert script(tp, "p")
    assert tp("submit", "toy", "--profile", "p").err == "cannot download to /scratch/cache\n"
    assert not toy.store.dir.exists()


def test_a_full_disk_leaves_no_half_run(toy, tp, monkeypatch):
    monkeypatch.setattr("tp.launch.submit.write_config", lambda *_: Path("/dev/full").write_text("x"))
    code, _, err = tp("submit", "toy", "--profile", "local")
    assert code == 1 and "runs is full" in err and not list(toy.store.dir.iterdir())


def test_without_slurm(toy, tp, monkeypatch):
    monkeypatch.setenv("PATH", "")
    code, _, err = tp("submit", "toy", "--profile", "cpu")
    assert code == 2 and "use --profile local" in err and not toy.store.dir.exists()
    checks = {check["name"]: check for check in tp("doctor", "--json").json()}
    assert (checks["slurm"]["result"], checks["tp"]["result"]) == ("warning", "ok")
