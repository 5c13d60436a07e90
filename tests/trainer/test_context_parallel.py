"""No number of CP ranks changes a tensor's gradient. The samples share prompts, and are longer than any window."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from tests.fixtures.models import MORE_FAMILIES, load_model
from tests.support.gradients import tps_gradients, transformers_gradients, worst_error
from tests.support.parity import batches, in_one_world, mine, start_trainer, weighted_loss
from tp.trainer.batch import Loss, Sample

pytestmark = pytest.mark.slow
GROUPS = batches(2)[1]
RECOMPUTED = {"activation_checkpointing": True}
CASES = {
    **{f"{family}-cp2": (family, {"cp": 2}) for family in ("qwen3", "qwen3_5", *MORE_FAMILIES, "gemma4_text")},
    **{f"{family}-cp2-tp2": (family, {"cp": 2, "tp": 2}) for family in ("qwen3", "qwen3_5", "gpt_oss", "olmo3")},
    "sequence parallel": ("qwen3", {"cp": 2, "tp": 2, "megatron": {"sequence_parallel": True}}),
    "two replicas": ("llama", {"cp": 2, "replicas": 2}),
    "two stages, recomputed": ("qwen3_5", {"cp": 2, "pp": 2, "megatron": RECOMPUTED}),
    "experts": ("qwen3_5_moe", {"cp": 2, "tp": 2, "ep": 4, "megatron": RECOMPUTED}),
    "latent attention": ("deepseek_v3", {"cp": 2, "tp": 2, "ep": 2}),
    "more ranks than kv heads": ("gpt_oss", {"cp": 4, "ep": 2}),
}


def size_of(settings):
    return settings["cp"] * settings.get("tp", 1) * settings.get("pp", 1) * settings.get("replicas", 1)


@pytest.fixture(scope="module")
def world_of(ranks, tiny_models):
    """The gradients of every case with that many ranks. With one, those of every family at CP 1."""

    @cache
    def train(count):
        own = {name: case for name, case in CASES.items() if size_of(case[1]) == count}
        if count == 1:
            own = {family: (family, {}) for family, _ in CASES.values()}
        cases = {}
        for name, (family, settings) in own.items():
            layout = {key: value for key, value in settings.items() if key != "replicas"}
            cases[name] = partial(tps_gradients, tiny_models(family), GROUPS, **layout)
        return ranks(count, in_one_world, cases)[0]

    return train


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_one_rank(world_of, case):
    family, settings = CASES[case]
    metrics, found = world_of(size_of(settings))[case]
    expected_metrics, expected = world_of(1)[family]
    assert found.keys() == expected.keys()
    assert worst_error(found, expected) < 1e-4
    assert metrics == pytest.approx(expected_metrics, rel=1e-4)


@pytest.mark.parametrize("family", [*MORE_FAMILIES, "gemma4_text"])
def test_and_that_is_transformers_in_every_tensor(world_of, tiny_models, family):
    model = load_model(tiny_models(family))
    found = world_of(1)[family][1]
    expected = transformers_gradients(model, weighted_loss(model, GROUPS))
    assert worst_error(found, expected) < 1e-3
    # The gradients of linear attention's decay are small differences of large sums, which float32 rounds by chunk.
    others = {name: one for name, one in found.items() if not name.endswith(("A_log", "dt_bias", "in_proj_a.weight"))}
    assert worst_error(others, expected) < 1e-4


def other_passes(folder, cp):
    """A loss on whole samples under an adapter, the likeliest ids, and a critic. One rank's stretch has no target."""
    from tp.device import world
    from tp.models.shapes import read_shape
    from tp.trainer.stored import Safetensors
    from tp.trainer.trainer import OtherModel

    critic = OtherModel(shape=read_shape(folder).with_head("scalar"), weights=Safetensors(folder), learning_rate=1e-3)
    trainer = start_trainer(folder, setup={"others": {"critic": critic}}, cp=cp, lora_cfg={"enabled": True})
    late = Sample(list(range(90)), [False] * 87 + [True] * 3)
    groups = mine([[late], *([replace(one, extras={}) for one in group] for group in GROUPS)])
    on_samples = Loss(lambda batch: (batch.sum(batch.logprobs).square() + batch.mean(batch.entropy), {}), "sample")
    on_values = Loss(lambda batch: ((batch.values - 1).square(), {}))
    steps = [trainer.step(groups, on_samples) for _ in range(2)]
    steps += [trainer.step(groups, on_values, model="critic") for _ in range(2)]
    best = trainer.outputs(groups, "policy", "vocabulary", top_k=3)
    return [step[name] for step in steps for name in ("loss", "grad_norm")], world.gather(best)[0][0][0]


def test_the_other_passes_give_what_one_rank_gives(ranks, tiny_model):
    [(expected, expected_best)] = ranks(1, other_passes, tiny_model, 1)
    for found, best in ranks(2, other_passes, tiny_model, 2):
        assert found == pytest.approx(expected, rel=1e-4)
        np.testing.assert_allclose(best, expected_best, atol=1e-3)
