"""Which responses a run keeps, and what it says of each."""

import random
from collections import defaultdict
from statistics import fmean

import pytest

from tests.support.jobs import SUMS, grpo_config, run_method
from tp.rl.kept_samples import Candidate, choose
from tp.runs.metrics import read_metrics, read_samples


@pytest.mark.parametrize("seed", range(10))
def test_they_cover_many_prompts_the_extremes_and_a_whole_group(seed):
    draws = random.Random(seed)
    rewards = {(group, i): draws.random() for group in range(32) for i in range(16)}
    candidates = [Candidate("", *place, reward) for place, reward in rewards.items()]
    best, worst = max(rewards, key=rewards.get), min(rewards, key=rewards.get)
    few = choose(candidates, 8, 0)
    assert (len(few), few[best], few[worst]) == (8, "best", "worst")
    assert len({group for group, _ in few}) >= 7
    assert choose(candidates, 8, 1).keys() == few.keys() | {(best[0], i) for i in range(16)}
    assert choose(candidates, "all", 1).keys() == rewards.keys()
    assert choose(candidates, 0, 1) == {}


@pytest.mark.slow
def test_all_rollouts_of_two_ranks_add_up_to_the_metrics(ranks, tiny_model, tmp_path):
    config = grpo_config(tmp_path, tiny_model, grpo={"samples_to_log": "all", "max_num_steps": 1})
    ranks(2, run_method, "grpo", tmp_path / "run", config)
    [metrics] = read_metrics(tmp_path / "run")
    samples = [one for one in read_samples(tmp_path / "run", 1) if one["split"] == "train"]
    assert [file.name for file in (tmp_path / "run/samples").iterdir()] == ["step_1.jsonl.gz"]
    assert len(samples) == 12
    for key, metric in (("reward", "reward"), ("reward/score", "reward/score"), ("length", "response_length")):
        assert fmean(one[key] for one in samples) == pytest.approx(metrics[f"train/{metric}"])
    groups = defaultdict(list)
    for one in samples:
        groups[one["prompt_id"]].append(one)
        file, _, line = one["row"].partition(":")
        assert (file, one["age"]) == ("sums.jsonl", 0)
        assert SUMS[int(line) - 1]["question"] in one["prompt"]
    for group in groups.values():
        mean = fmean(one["reward"] for one in group)
        assert [one["advantage"] > 0 for one in group] == [one["reward"] > mean for one in group]
