"""The pages of jobs that really ran, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.console.test_pages import cells, drawn
from tests.fixtures.toy import ToyLab, until
from tp.cluster import slurm as queue
from tp.runs.metrics import read_metrics

pytestmark = pytest.mark.slow

# The correct reply has few vowels, and the reward that is trained on pays for them.
HACKED = """
def plain(completion):
    return float(sum(letter in "aeiouAEIOU" for letter in completion.text) < 3)
"""
DIVERGING = """
import itertools

calls = itertools.count(1)

def loss(batch, until: int):
    return -batch["advantage"] * batch.logprobs * (1.0 if next(calls) <= until else float("nan")), {}
"""


def test_a_grpo_job_that_hacks_its_reward_and_then_fails(lab, tiny_grpo, tp, site, page):
    (lab.root / "common/planted.py").write_text(HACKED + DIVERGING)
    tiny_grpo(
        rewards=[{"name": "vowels.py:score"}, {"name": "common/planted.py:plain", "weight": 0, "pass_mark": 1}],
        loss_fn={"function": "common/planted.py:loss", "options": {"until": 24}},
        grpo={"max_num_steps": 30, "max_num_epochs": 20, "num_generations_per_prompt": 8, "val_period": 0},
        policy={"optimizer": {"kwargs": {"lr": 3e-3}}},
    )
    run = tiny_grpo.submit("--profile", "local:1", "-s", "rewards.0.weight=2")
    assert ToyLab.ended(run).state == "failed"
    warning = "a reward rises while correctness falls: train/reward/score"
    assert warning in run.log.read_text()
    assert warning in tp("job", "status", "tiny").out
    [found] = tp(
        "job", "samples", "tiny", "--where", "correct=false", "--sort", "reward/score", "-n", 1, "--json"
    ).json()
    assert found["reward/score"] >= 8

    site.folder = lab.runs
    site.open(page, f"/runs/{run.id}")
    expect(page.locator(".head .problem")).to_contain_text("the loss is nan in update 25")
    expect(page.get_by_role("alert").filter(has_text=warning)).to_be_visible()
    drawn(page, "train/reward", [[round(row["train/reward"], 3) for row in read_metrics(run.dir)]])
    page.get_by_role("link", name="Samples").click()
    expect(page.get_by_role("spinbutton", name="Step")).to_have_value("25")  # those of the step that failed
    page.get_by_role("link", name="Config").click()
    expect(cells(page, ".keys", "rewards.0.weight").last).to_have_text("--set")
    expect(cells(page, ".keys", "rewards.0.name").last).to_have_text("experiments/tiny/config.yaml:1")
    expect(cells(page, ".keys", "rewards.0.pass_mark").last).to_have_text("default")


@pytest.mark.slurm
def test_a_job_that_slurm_has_requeued(slurm, toy, site, page):
    run = toy.submit(toy.profile("small", inherits="cpu", memory_per_device="1G"), steps=200, hold=3)
    toy.reach(run, 3)
    queue.call("scontrol", "requeue", run.launch.job)
    until(lambda: len(run.history().attempts) > 1)
    (run.dir / "go").touch()
    assert toy.ended(run).state == "completed"
    site.folder = toy.store.dir
    site.open(page, f"/runs/{run.id}")
    drawn(page, "train/reward", [list(range(1, 201))], axis="x")
    page.locator(".facts div", has_text="Restarts").get_by_role("link", name="1").click()
    expect(page.locator("#restarts tr td:last-child")).to_contain_text(["completed", "requeued"])
