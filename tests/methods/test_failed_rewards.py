"""A reward that fails on some completions, in GRPO and in `tp eval`."""

import re
from statistics import fmean

import pytest

from tests.methods.test_grpo_settings import locked_to
from tests.results.test_results import queued, run_task  # noqa: F401
from tests.support.jobs import SUMS, grpo_config, with_its_log, write_rows
from tp.lab.resolve import resolve
from tp.runs.metrics import read_metrics, read_samples

FLAKY = """
def score(completion):
    if sum(map(ord, completion.text)) % 3 == 0:
        raise TimeoutError("the grader is busy")
    return 1
"""


@pytest.mark.parametrize(("version", "on_error"), [("1.0", "zero"), ("1.1", "leave_out")])
def test_an_older_lock_keeps_counting_failures_as_0(experiment, version, on_error):
    assert resolve(locked_to(experiment(), version)).config.scoring.on_error == on_error


def _counting_what_is_trained(*arguments):
    from tp.rl import training

    trained, make = [], training.trained_samples

    def spy(*given):
        samples = make(*given)
        trained.extend(sample for group in samples for sample in group)
        return samples

    training.trained_samples = spy
    return *with_its_log(*arguments), len(trained)


@pytest.mark.slow
@pytest.mark.parametrize(("on_error", "words"), [("leave_out", "and are left out"), ("zero", "which counts as 0")])
def test_failures_teach_nothing_unless_they_count_as_0(ranks, tiny_model, tmp_path, on_error, words):
    grpo = {"max_num_steps": 1, "max_val_samples": 12, "samples_to_log": 12}
    config = grpo_config(tmp_path, tiny_model, grpo=grpo, scoring={"on_error": on_error})
    config["policy"]["generation"]["val_temperature"] = 1.0
    config["policy"]["optimizer"] = {"kwargs": {"lr": 1e-7}}  # so that validation fails as often as training
    (tmp_path / "common/rewards/vowels.py").write_text(FLAKY)
    logged, log, trained = ranks(1, _counting_what_is_trained, "grpo", tmp_path / "run", config)[0]
    metrics = logged[1]
    samples = [sample for sample in read_samples(tmp_path / "run", 1) if sample["split"] == "train"]
    failed = [sample for sample in samples if sample["error"]]
    assert 0 < len(failed) / 12 == metrics["train/reward_errors"]
    assert metrics["val/reward_errors"] > 0
    assert re.search(rf"in step 1, {len(failed)} of 12 completions made a reward fail, {words}.*grader is busy", log)
    assert log.count("Traceback") == 1
    if on_error == "zero":
        assert metrics["train/grad_norm"] > 0 and trained == 12
        assert metrics["val/accuracy"] == pytest.approx(1 - metrics["val/reward_errors"])
    else:
        assert metrics["train/grad_norm"] == 0  # all that were scored earned the same
        assert trained == 12 - len(failed)
        assert (metrics["train/reward"], metrics["train/reward/score"], metrics["val/accuracy"]) == (1, 1, 1)
        assert {sample["reward"] for sample in failed} == {None}


@pytest.mark.slow
def test_in_an_evaluation_a_failure_has_no_reward_and_is_not_correct(lab, queued, ranks, tiny_model):  # noqa: F811
    (lab.root / "common/rewards/flaky.py").write_text(FLAKY)
    write_rows(lab.root / "sums.jsonl", SUMS)
    flags = ["--data", "sums.jsonl", "-k", "2", "--max-new-tokens", "4", "-s", "rewards=[common/rewards/flaky.py]"]
    folder = queued("eval", tiny_model, "--profile", "local", *flags, "-s", "eval.pass_mark=0")
    ranks(1, run_task, folder)
    metrics, samples = read_metrics(folder)[-1], read_samples(folder, 0)
    assert {(sample["reward"], sample["correct"]) for sample in samples if sample["error"]} == {(None, False)}
    assert metrics["eval/reward"] == 1
    assert metrics["eval/accuracy"] == pytest.approx(fmean(not sample["error"] for sample in samples))
