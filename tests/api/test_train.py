"""Scripts that call `tp.train`, run as a user would: in a folder that is no lab."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tp as api
from tests.fixtures.toy import until
from tests.lab.test_manual import blocks
from tests.support.jobs import write_rows
from tp.extend import pickled
from tp.runs.run import Run
from tp.runs.status import status

ENDING = "\nimport sys; assert 'torch' not in sys.modules; print(folder)"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TP_RUNS_DIR", raising=False)
    write_rows(tmp_path / "chats.jsonl", [{"prompt": f"{n}+1?", "completion": str(n + 1)} for n in range(80)])


def start(script):
    Path("script.py").write_text(script)
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def trained(script, model):
    process = start(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", os.path.relpath(model)) + ENDING)
    out, err = process.communicate()
    assert process.returncode == 0 and "step 2/2" in err, err
    return Path(out.strip())


@pytest.mark.slow
def test_the_manuals_first_script_gives_a_trained_model(tiny_model):
    import torch

    from tests.fixtures.models import load_model

    folder = trained(blocks("python.md", "python")[0], tiny_model)
    assert not torch.equal(load_model(folder).lm_head.weight, load_model(tiny_model).lm_head.weight)


@pytest.mark.slow
def test_the_manuals_reward_travels_and_the_commands_open_its_run(tiny_model, tp):
    trained(blocks("python.md", "python")[1], tiny_model)
    Path("script.py").unlink()
    for line in blocks("python.md", "sh")[0].splitlines():
        assert tp(*shlex.split(line)[1:]).code == 0
    samples = tp("job", "samples", "grpo", "--step", "3", "--json").json()
    assert samples and all(one["reward"] == pytest.approx(1 - len(one["completion"]) / 100) for one in samples)


@pytest.mark.slow
@pytest.mark.slurm
def test_the_manuals_model_sampler_is_called_on_slurm(slurm, tiny_model, tmp_path):
    from peft import AutoPeftModelForCausalLM

    script = blocks("python.md", "python")[2].replace("train(config)", "train(config, profile='cpu:1')")
    note = f"print(self.lag, len(checkpoints), file=open('{tmp_path}/called', 'a'))\n        return checkpoints"
    folder = trained(script.replace("return checkpoints", note), tiny_model)
    assert Run(folder.parent).launch.job and {"1 1", "1 2"} <= set(Path("called").read_text().splitlines())
    adapter = AutoPeftModelForCausalLM.from_pretrained(folder).state_dict()
    assert any(name.endswith("lora_B.default.weight") for name in adapter)


def test_a_failure_is_raised_with_its_cause():
    with pytest.raises(api.InputError, match=r"needs your train\.sh"):
        api.train({"method": "custom"})
    Path("train.sh").write_text("exit 7")
    with pytest.raises(api.JobError, match=r"mine-.* failed: .*train\.sh exited with status 7"):
        api.train({"method": "custom"}, name="mine")


def test_ctrl_c_stops_a_local_run_and_the_script(tmp_path):
    Path("train.sh").write_text(f"touch {tmp_path}/began; exec sleep 60")
    # Under a shell's `&`, the tests and all that they start ignore SIGINT.
    listening = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start(f"{listening}; import tp; tp.train({{'method': 'custom'}})")
    until(Path("began").exists)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("KeyboardInterrupt\n")
    assert status(Run(*tmp_path.glob("runs/*"))).state == "stopped"


@pytest.mark.slow
def test_a_job_on_another_python_refuses_the_pickle(tiny_model, monkeypatch):
    monkeypatch.setattr(pickled, "_PYTHON", "cpython 3.4")  # in this process, and so not in the job
    monkeypatch.setattr("tp.inspection.inspector.Inspector.inspect", lambda _, variants: [[] for _ in variants])
    config = {"grpo": {"num_prompts_per_step": 2}, "policy": {"model_name": tiny_model}, "rewards": [lambda one: 1]}
    with pytest.raises(api.JobError, match=r"rewards\.0\.name: .* pickled by cpython 3\.4, and cannot run on this"):
        api.train(config | {"data": {"train": {"data_path": "chats.jsonl"}}})
