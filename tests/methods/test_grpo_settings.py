"""The importance sampling correction's settings, and the defaults that an older lock keeps."""

import json

import pytest

from tp.config.schema import Section
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.lab.lab import Lab
from tp.lab.lock import LOCK_FILE, Lock
from tp.lab.resolve import resolve
from tp.methods.grpo.config import GRPOConfig

TYPE, LOW, HIGH = (f"loss_fn.truncated_importance_sampling_{end}" for end in ("type", "ratio_min", "ratio"))
CHANGED = ["kl_score_gradient", "use_importance_sampling_correction", "sequence_level_importance_weights"]


def locked_to(made, version):
    file = made.folder / LOCK_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": version}))
    return Lab(made.lab.root).experiment(made.name)


@pytest.mark.parametrize(
    ("version", "settings", "in_bfloat16", "in_float32"),
    [
        ("1.1", [], True, False),
        ("1.0", [], False, False),
        ("1.0", ["grpo.async_grpo.enabled=true"], True, True),
        ("1.0", ["loss_fn.use_importance_sampling_correction=auto"], True, False),
        ("1.1", ["loss_fn.use_importance_sampling_correction=null"], False, False),
        ("1.1", ["loss_fn.use_importance_sampling_correction=false"], False, False),
        ("1.1", ["loss_fn.use_importance_sampling_correction=true"], True, True),
    ],
)
def test_when_the_correction_is_on(experiment, version, settings, in_bfloat16, in_float32):
    config = resolve(locked_to(experiment(), version), overrides=settings).config
    assert config._is_corrected(config.loss_fn, bfloat16=True) is in_bfloat16
    assert config._is_corrected(config.loss_fn, bfloat16=False) is in_float32


def test_an_older_lock_keeps_its_defaults_until_it_is_renewed(experiment, tp):
    locked_to(experiment(), "1.0")

    def values():
        return [tp("config", "x", "--json").json()["loss_fn"][key] for key in CHANGED]

    assert values() == [False, None, False]
    assert LOCK_FILE in next(line for line in tp("config", "x", "--explain").out.splitlines() if CHANGED[0] in line)
    preview = tp("lock", "x", "--dry-run").out
    assert "loss_fn.kl_score_gradient: false → true" in preview
    assert values() == [False, None, False]
    assert tp("lock", "x").out == preview.replace("would be", "is")
    assert values() == [True, "auto", "auto"]
    assert tp("lock", "x").out.count("\n") == 1


def test_tp_lock_leaves_out_a_key_that_the_experiment_sets(experiment, tp):
    locked_to(experiment("loss_fn: {use_importance_sampling_correction: false}"), "1.0")
    said = tp("lock", "x").out
    assert [key for key in CHANGED if f"loss_fn.{key}:" in said] == [CHANGED[0], CHANGED[2]]


def test_k1_without_a_gradient_is_warned_of(experiment, tp):
    locked_to(experiment("loss_fn: {reference_policy_kl_penalty: 0.1, reference_policy_kl_type: k1}"), "1.0")
    code, _, err = tp("validate", "x")
    assert code == 0 and "k1 has no gradient" in err


class Extended(GRPOConfig):
    pass


class Unrelated(Section):
    pass


def test_a_plugin_that_extends_grpo_is_locked_to_its_defaults_too(monkeypatch, tmp_path):
    recipe = Recipe(name="mine/median", summary="", schema="unused:Extended", run="unused:run", version="3.7")
    monkeypatch.setattr(Recipe, "load_schema", lambda _: Extended)
    changes = Lock("mine/median", "3.7", None).later_changes(recipe)
    assert [one.key.key[-1] for one in changes] == [*CHANGED, "split_by", "on_error", "val_accuracy"]
    (file := tmp_path / LOCK_FILE).write_text(Lock.of(recipe).text())
    assert Lock.read(file, "").later_changes(recipe) == []
    monkeypatch.setattr(Recipe, "load_schema", lambda _: Unrelated)
    assert "builds_on" not in Lock.of(recipe).text()


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ([f"{TYPE}=icepop"], 2, "_ratio_min: 0.5 and truncated_importance_sampling_ratio: 5"),
        ([f"{TYPE}=seq-mask-tis", f"{LOW}=0.999"], 2, "needs both of its bounds"),
        ([f"{LOW}=3"], 2, "is above the upper bound 2"),
        ([f"{TYPE}=icepop", f"{LOW}=0.2", f"{HIGH}=0.5"], 2, "on which sampler and trainer agree"),
        (
            [f"{TYPE}=seq-mask-tis", f"{LOW}=0.9", f"{HIGH}=1.1", "loss_fn.sequence_level_importance_ratios=true"],
            2,
            "unbounded",
        ),
        ([f"{TYPE}=null", f"{HIGH}=3"], 0, "the bounds do nothing"),
        ([f"{TYPE}=icepop", f"{LOW}=1", f"{HIGH}=1"], 2, "put one bound below 1"),
        ([f"{HIGH}=0.5"], 0, "nearly every weight is clamped"),
        ([f"{LOW}=1.5"], 0, "nearly every weight is clamped"),
        ([f"{LOW}=0.5", "policy.precision=float32"], 0, f"--set: warning: {LOW}: does nothing"),
        ([f"{HIGH}=5", "loss_fn.use_importance_sampling_correction=false"], 0, f"{HIGH}: does nothing"),
    ],
)
def test_bounds_that_make_no_sense(experiment, tp, settings, code, words):
    experiment()
    result = tp("validate", "x", *(f"--set={one}" for one in settings))
    assert result.code == code and words in result.err


def test_the_usual_bounds_pass(experiment, tp):
    experiment()
    assert tp("validate", "x", "-s", f"{TYPE}=icepop", "-s", f"{LOW}=0.5", "-s", f"{HIGH}=5") == (0, "", "")


@pytest.mark.parametrize(("profile", "warned"), [("cpu:1", True), ("h200:8", False)])
def test_bounds_are_warned_of_where_the_profile_makes_the_run_float32(experiment, tp, profile, warned):
    experiment()
    said = tp("validate", "x", "--profile", profile, "-s", f"{HIGH}=5").err
    assert ("the correction is off here" in said) is warned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["grpo.partial_rollouts.oversampling=5"], "lower it to 4"),
        (["loss_fn.use_importance_sampling_correction=false"], "grpo.partial_rollouts trains on samples of older"),
        (["grpo.async_grpo={enabled: true, max_trajectory_age_steps: 4}"], "is below async_grpo"),
    ],
)
def test_partial_rollouts_refuse_what_would_break_their_bound(experiment, settings, message):
    with pytest.raises(InputError, match=message):
        resolve(experiment(), overrides=["grpo.partial_rollouts.enabled=true", *settings])
