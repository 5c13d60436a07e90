"""The arithmetic and the measuring of `make bench`, without either trainer."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks.speed import run_tp, run_trl, survey
from benchmarks.speed.flops import Size, step_flops
from benchmarks.speed.report import Run, render, summarise
from benchmarks.speed.watch import watch
from benchmarks.speed.work import TABLE, Task, Work, write_rows
from tp.extend.registry import find_recipe

STEPS = """
import subprocess, sys, time
hog = subprocess.Popen([sys.executable, "-c", "held = b'x' * 2**28; print(flush=True); input()"], stdin=-1, stdout=-1)
hog.stdout.readline()
for step in (1, 2, 3):
    time.sleep(0.5)
    with open("steps.jsonl", "a") as file:
        file.write('{"step": %d}\\n' % step * 2)
hog.kill()
"""


def run(start, step, memory=1.0, **phases):
    return Run([start + step * number for number in (1, 2, 3)], memory, None, 100, 0.5, phases=phases)


def test_the_table():
    ours = [run(20, seconds, 3, sample=4, train=5, weights=0.5) for seconds in (8, 10, 12)]
    row = summarise({"tp": ours, "trl": [run(7, 24, 4), run(7, 30, 5), run(7, 40, 4)]}, flops=5e11, rate=1e11)
    assert row["ratio"] == {"median": 3, "min": 2, "max": 5}
    assert (row["tp"]["start_s"], row["tp"]["share_of_rate"], row["trl"]["memory_gib"]) == (20, 0.5, 5)
    assert row["tp"]["overhead"] == pytest.approx(0.1) and row["tp"]["phases_s"]["other"] == 0.5
    machine = {"precision": "float32", "name": "a CPU", "rate": 1e11, "tp": "1", "trl": "2"}
    text = render(json.loads(json.dumps({"machine": machine, "model": "m", "profile": "p", "rows": {"grpo": row}})))
    assert "3.00 × (2.00 to 5.00)" in text and "10.0%" in text


def test_useful_flops_count_a_prompt_once_and_leave_out_the_warm_up():
    size = Size(body=1000, head=100, attention=1)
    forward = 2 * 1000 * (10 + 2 * 4) + 2 * 100 * 2 * 4 + 4 * (50 + 2 * 4 * 12)
    grpo = Work("", "grpo", batch=1, steps=2, repeats=1, samples=2, kl=0.01)
    assert step_flops(grpo, size, [(99, []), (10, [])], new_tokens=4) == 5 * forward
    dpo = Work("", "dpo", batch=1, steps=2, repeats=1, kl=0.1)
    assert step_flops(dpo, size, [(99, [1, 1]), (10, [4, 4])], new_tokens=0) == 4 * forward
    rows, opening = [(10, [4, 4])] * 4, 2 * 1000 * 6 + 4 * 18
    assert step_flops(Work("", "sft", 2, 2, 1), size, rows, 0, opening=6) == 3 * (2 * forward - opening)


def test_steps_and_a_childs_memory_are_seen_from_outside(tmp_path):
    watched = watch([sys.executable, "-c", STEPS], tmp_path, "steps.jsonl", os.environ)
    assert len(watched.ends) == 3 and 0.7 < watched.ends[2] - watched.ends[0] < 2
    assert 0.21 < watched.memory_gib < 0.32
    with pytest.raises(SystemExit, match="no luck"):
        watch([sys.executable, "-c", "exit('no luck')"], tmp_path, "steps.jsonl", os.environ)


@pytest.mark.parametrize("device", TABLE)
def test_both_sides_get_the_same_batch(tmp_path, device):
    record = dict.fromkeys(("question", "instruction", "input", "output", "chosen", "rejected"), "text")
    (tmp_path / "source").write_text(json.dumps([record] * 2000))
    for work in TABLE[device]:
        write_rows(work, tmp_path / "source", tmp_path / "rows")
        assert len((tmp_path / "rows").read_text().splitlines()) == work.steps * work.batch
        task = Task(work, "model", "rows", device)
        ours = find_recipe(work.method).load_schema().model_validate(run_tp.config(task))
        theirs = run_trl.arguments(task, 2, {})
        batch = ours.policy.train_global_batch_size or ours.grpo.num_prompts_per_step * work.samples
        assert batch == 2 * theirs["per_device_train_batch_size"] * theirs["gradient_accumulation_steps"]


@pytest.mark.slow
def test_a_model_that_was_never_cached_comes_with_its_tokenizer(tiny_model, tmp_path, monkeypatch):
    def download(_, file, revision):
        return Path(shutil.copy(tiny_model / file, tmp_path)) if (tiny_model / file).exists() else None

    monkeypatch.setattr("tp.models.hub._fetch_optional", download)
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": [{"role": "user", "content": "1 + 1"}]}')
    folder, _ = survey.model("nobody/uncached")
    assert folder == str(tmp_path) and survey.lengths(folder, data) == survey.lengths(tiny_model, data)
