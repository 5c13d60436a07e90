"""Maths, code and an agent in one run, on the private Slurm."""

import pytest
import torch

from tests.fixtures.toy import until
from tests.fixtures.trained import completed
from tests.support.jobs import SUMS, run_method, write_rows
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import Run
from tp.runs.status import status

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.usefixtures("slurm", "bubblewrap")]

VOWELS = "common/rewards/vowels.py:score"
# It waits in the third step of a job while the lab has the file `hold`.
AGENT = """
import json, os, pathlib, time
from openai import OpenAI

def run(task):
    lab = pathlib.Path(os.environ.get("LAB", "/nowhere"))
    for progress in lab.glob("runs/*/progress.json"):
        while (lab / "hold").exists() and json.loads(progress.read_text())["step"] == 2:
            (lab / "holding").touch()
            time.sleep(0.1)
    messages = list(task.prompt)
    for _ in range(2):
        reply = OpenAI().chat.completions.create(model="policy", messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": "More."}]
    return sum(map(ord, reply.content)) % 100 / 100
"""
# A random model writes no code block, so this reward wraps its reply in a program, which passes for about half.
PROGRAM = """
from dataclasses import replace
from tp.rewards.code import code

def program(completion):
    return code(replace(completion, text=f"```python\\ntext = {completion.text.encode().hex()!r}\\n```"))
"""


def state(run_dir, model):
    from tp.trainer.stored import Safetensors, Trained

    trained = Trained(Checkpoints(run_dir).find("4"), Safetensors(model))
    metrics = [{name: value for name, value in row.items() if "perf/" not in name} for row in read_metrics(run_dir)]
    return {name: trained.read(name) for name in trained.names}, metrics, read_samples(run_dir, 4)


def test_each_task_has_curves_and_a_stopped_run_resumes_exactly(lab, tiny_grpo, tp, ranks, tiny_model):
    (lab.root / "common/agent.py").write_text(AGENT)
    (lab.root / "common/program.py").write_text(PROGRAM)
    sums = write_rows(lab.root / "maths.jsonl", SUMS)
    tests = [{"prompt": f"Write text {n}.", "tests": "assert sum(bytes.fromhex(text)) % 2"} for n in range(12)]
    agent = {"name": "agent", "options": {"function": "common/agent.py:run"}, "reproducible": True}
    sources = [
        sums | {"name": "maths", "rewards": ["math", VOWELS]},
        write_rows(lab.root / "code.jsonl", tests) | {"name": "code", "rewards": ["code", "common/program.py:program"]},
        sums | {"name": "agent", "rewards": [], "environment": agent | {"step_timeout_seconds": 600}},
    ]
    config = tiny_grpo(
        data={"train": sources, "validation": sources},
        policy={"max_total_sequence_length": 128},
        grpo={"num_prompts_per_step": 9, "num_generations_per_prompt": 2, "max_num_steps": 4, "max_val_samples": 1},
    )
    (lab.root / "profiles/one.yaml").write_text(f"inherits: cpu\nenv: {{LAB: '{lab.root}', OMP_NUM_THREADS: '1'}}\n")
    (lab.root / "hold").touch()
    run = tiny_grpo.submit("--profile", "one")
    ranks(1, run_method, "grpo", unbroken := lab.root / "unbroken", config)

    until(lambda: (lab.root / "holding").exists() or not status(run).active, seconds=600)
    assert tp("job", "stop", run.id).code == 0
    until(lambda: run.attempt(0).has("halt"))
    (lab.root / "hold").unlink()
    assert until(lambda: not (now := status(run)).active and now, seconds=600).state == "stopped", run.log.read_text()
    assert tp("job", "resume", run.id).code == 0
    assert completed(Run(run.dir)).history().attempts[1].checkpoint in (2, 3)

    (weights, *logged), (expected_weights, *expected) = state(run.dir, tiny_model), state(unbroken, tiny_model)
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)
    assert logged == expected
    rows = logged[0]
    for name in ("maths/reward/math", "code/reward/code", "code/reward/program", "agent/reward/environment"):
        assert sum(f"train/{name}" in row for row in rows) >= 3 and f"val/{name}" in rows[-1]
    assert any(0 < row.get("train/code/reward/program", 0) < 1 for row in rows)
    assert all(row["train/logprob_gap"] < 1e-4 and not row["train/reward_errors"] for row in rows)
