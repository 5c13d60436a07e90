"""tp as a user installs it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.jobs import SUMS, write_rows

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments, cwd=copy)
    return copy


def new_environment(folder):
    venv.create(folder, symlinks=True)
    return [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet"], folder / "bin/tp"


@pytest.mark.parametrize(("way", "method"), [("wheel", "grpo"), ("git", "sft")])
def test_an_installed_tp_makes_a_lab_and_runs_a_job(source, tmp_path, tiny_model, way, method):
    install, tp = new_environment(tmp_path / "env")
    if way == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)  # by way of the sdist
        call(*install, *tmp_path.glob("*.whl"), cwd=tmp_path)
    else:
        call(*install, "--no-deps", f"git+file://{source}", cwd=tmp_path)
    lab, site = tmp_path / "lab", next(tmp_path.glob("env/lib/*/site-packages"))
    # This environment's packages stand in for the extra `train`, which takes minutes to install.
    borrow = lambda: (site / "engines.pth").write_text(sysconfig.get_path("purelib"))  # noqa: E731
    if way == "git":
        borrow()
    call(tp, "init", lab, cwd=tmp_path)
    call(tp, "new", "first", "--method", method, cwd=lab)
    assert call(tp, "validate", "first", cwd=lab) == ""  # for the wheel, in the base install
    assert "sbatch" in call(tp.with_name("sf"), "submit", "first", "--profile", "h200:8", "--dry-run", cwd=lab).lower()
    borrow()
    assert call(tp.with_name("python"), "-c", "import tp; print(tp.__file__)", cwd=lab).startswith(str(site))

    settings = [f"{method}.max_num_steps=2", "policy.max_total_sequence_length=40"]
    if method == "grpo":
        settings += ["grpo.num_prompts_per_step=2", "grpo.num_generations=2"]
    else:
        settings += ["policy.train_global_batch_size=2"]
    data = write_rows(tmp_path / "sums.jsonl", SUMS)["data_path"]
    flags = ["--model", tiny_model, "--train-data", data, *(part for one in settings for part in ("-s", one))]
    call(tp, "submit", "first", "--profile", "local", "--wait", *flags, cwd=lab)
    assert [row["step"] for row in json.loads(call(tp, "job", "metrics", "first", "--json", cwd=lab))][-2:] == [1, 2]
