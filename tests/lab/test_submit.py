"""Validation and the snapshot, as `tp submit` uses them."""

import pytest

DRY_RUN = ("submit", "x", "--profile", "h200:8", "--dry-run")


@pytest.mark.parametrize("mistake", ["policy: {train_global_batch_size: 100}", "grpo: {sed: 1}", "grpo: {seed: -1}"])
def test_submit_validates_first_unless_told_not_to(tp, lab, experiment, mistake):
    experiment(mistake)
    assert tp(*DRY_RUN).code == 2
    code, out, err = tp(*DRY_RUN, "--no-validate")
    assert code == 0 and "#SBATCH" in out, err
    assert not lab.runs.exists()


def test_set_is_checked_even_so_before_anything_is_written(tp, lab, experiment):
    experiment()
    code, _, err = tp("submit", "x", "--profile", "local", "--no-validate", "-s", "grpo.seed=abc")
    assert code == 2 and "grpo.seed must be a whole number" in err
    assert not lab.runs.exists()


@pytest.mark.slow
def test_a_job_runs_from_its_snapshot(toy):
    (toy.root / "experiments/toy/.env").write_text("A=1\n")
    (toy.root / "experiments/toy/config.yaml").write_text("steps: ${oc.env:TOY_STEPS}\n")
    done = toy.call("submit", "toy", "--profile", toy.profile("p", inherits="local", env={"TOY_STEPS": "2"}))
    (toy.root / "experiments/toy/config.yaml").write_text("steps: broken\n")
    assert "left out of the snapshot (looks like a secret): experiments/toy/.env" in done.stderr
    toy.ended(toy.store.find("toy"))
    assert toy.json("job", "metrics", "toy")[-1]["step"] == 2


def test_validate_gives_its_warnings_as_json(tp, experiment):
    experiment()
    assert tp("validate", "x", "--json").json() == {"warnings": []}
    off_policy = ("-s", "policy.train_global_batch_size=8")
    (warning,) = tp("validate", "x", "--json", "--profile", "h200:8", *off_policy).json()["warnings"]
    assert "off-policy" in warning
    assert tp("validate", "x", "--json", "-s", "grpo.seed=-1")[:2] == (2, "")
