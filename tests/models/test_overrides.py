"""``policy.hf_config_overrides`` reaches trainer, sampler and export alike."""

import json

import pytest

from tests.fixtures.models import load_model
from tests.support.jobs import grpo_config, run_method
from tests.support.parity import batches, token_logprobs
from tests.trainer.test_checkpoints import exported, trained
from tp.models.overrides import overridden

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
OVERRIDES = {"rope_scaling": YARN, "max_position_embeddings": 128}
THETA = {"rope_type": "default", "rope_theta": 5.0}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_parameters": THETA}, {"rope_parameters": THETA | YARN}),
        ({"rope_theta": 5.0, "rope_scaling": None}, {"rope_theta": 5.0, "rope_scaling": YARN}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": YARN}),
        ({"text_config": {"rope_parameters": THETA}}, {"text_config": {"rope_parameters": THETA | YARN}}),
        (
            {"rope_parameters": {"full_attention": THETA, "sliding_attention": THETA}},
            {"rope_parameters": {"full_attention": THETA | YARN, "sliding_attention": THETA}},
        ),
    ],
)
def test_either_name_of_rope_works_on_each_form_of_a_config_and_keeps_its_theta(config, expected, key):
    assert overridden(config, {key: YARN}) == expected


def test_a_theta_at_the_top_reaches_the_place_that_is_read():
    assert overridden({"rope_parameters": THETA}, {"rope_theta": 7.0})["rope_parameters"]["rope_theta"] == 7.0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hidden_layers": 8}, "other tensors than its weights have"),
        ({"max_position_embedding": 9}, "has no setting max_position_embedding that tp can change; did you mean max_"),
        ({"rope_scaling": YARN | {"factr": 2}}, "has no factr; did you mean factor?"),
        ({"rope_scaling": {"factor": 4.0}}, "has no factor; set rope_type too"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn needs original_max_position_embeddings"),
        ({"rope_scaling": YARN | {"factor": "4x"}}, "factor is '4x'"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type is dynamic"),
        ({"rope_scaling": "yarn"}, "has a wrong value"),
        ({"max_position_embeddings": "128k"}, "max_position"),
    ],
)
def test_a_mistake_is_named_under_its_key(tp, experiment, overrides, message):
    experiment(f"policy: {json.dumps({'hf_config_overrides': overrides})}", method="grpo")
    code, _, err = tp("validate", "x", "--model", "Qwen/Qwen3-8B")
    assert code == 2
    assert "policy.hf_config_overrides" in err
    assert message in err


def test_yarn_makes_room_for_longer_sequences(tp, experiment):
    arguments = ("validate", "x", "--model", "Qwen/Qwen3-32B", "-s", "policy.max_total_sequence_length=131072")
    overrides = {"rope_scaling": YARN | {"original_max_position_embeddings": 32768}, "max_position_embeddings": 131072}
    experiment(method="grpo")
    assert "in policy.hf_config_overrides" in tp(*arguments).err
    assert tp(*arguments, "-s", f"policy.hf_config_overrides={json.dumps(overrides)}").code == 0


@pytest.mark.slow
def test_the_export_computes_what_the_trainer_does(ranks, tiny_model, tmp_path):
    [expected] = ranks(1, trained, tiny_model, tmp_path, hf_config_overrides=OVERRIDES)
    sample = batches(1)[0][0][1]
    plain = exported(tiny_model, tmp_path, 1, tmp_path / "plain")
    changed = exported(tiny_model, tmp_path, 1, tmp_path / "changed", overrides=OVERRIDES)
    assert token_logprobs(load_model(changed), sample).tolist() == pytest.approx(expected, abs=1e-4)
    assert token_logprobs(load_model(plain), sample).tolist() != pytest.approx(expected, abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_so_does_the_sampler_past_the_trained_length(ranks, tiny_models, tmp_path, family):
    policy = {"hf_config_overrides": OVERRIDES, "generation": {"max_new_tokens": 40}, "max_total_sequence_length": 96}
    config = grpo_config(tmp_path, tiny_models(family), policy=policy, grpo={"max_num_steps": 1})
    assert ranks(1, run_method, "grpo", tmp_path / "run", config)[0][1]["train/logprob_gap"] < 1e-4


def test_yarn_is_refused_on_a_rope_that_it_would_replace(tp, experiment):
    pytest.importorskip("tp_gemma")
    experiment(f"policy: {json.dumps({'hf_config_overrides': {'rope_scaling': YARN}})}", method="grpo")
    assert "cannot be made yarn" in tp("validate", "x", "--model", "google/gemma-4-26B-A4B-it").err
