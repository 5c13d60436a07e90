"""Loss and gradient norm over three steps, against transformers."""

from functools import cache, partial

import pytest

from tests.fixtures.models import FAMILIES, MORE_FAMILIES, WITH_EXPERTS, save_model
from tests.support.parity import batches, by_tp, by_transformers, in_one_world

pytestmark = pytest.mark.slow
LAYOUTS = {
    "tp2": (2, {"tp": 2}),
    "pp2": (2, {"pp": 2}),
    "dp2": (2, {}),
    "tp2-pp2": (4, {"tp": 2, "pp": 2}),
}
RECOMPUTED = {"activation_checkpointing": True}
OPTIONS = {
    "one micro-batch": ("qwen3", 1, {"budget": 4096}),
    "each sample alone": ("qwen3", 1, {"budget": 1}),
    "tied at pp4": ("qwen2", 4, {"pp": 4}),
    "tied at pp2 dp2": ("qwen2", 4, {"pp": 2}),
    "uneven stages": ("qwen3_5", 2, {"pp": 2, "megatron": {"num_layers_in_last_pipeline_stage": 1}}),
    "three stages": ("llama", 3, {"pp": 3}),
    "sequence parallel": ("qwen3", 4, {"tp": 2, "pp": 2, "megatron": {"sequence_parallel": True}}),
    "sequence parallel, linear attention": ("qwen3_5", 2, {"tp": 2, "megatron": {"sequence_parallel": True}}),
    "recomputed": ("qwen3_5", 2, {"pp": 2, "megatron": {"activation_checkpointing": True}}),
    "recomputed experts": ("qwen3_moe", 2, {"ep": 2, "megatron": {"activation_checkpointing": True}}),
    "more ranks than kv heads": ("qwen2", 4, {"tp": 4}),
    "more ranks than kv heads, gated": ("qwen3_5", 4, {"tp": 4}),
    "ep2": ("qwen3_moe", 2, {"ep": 2}),
    "ep2 tp2 dp2": ("qwen3_moe", 4, {"ep": 2, "tp": 2}),
    "an expert a rank": ("qwen3_moe", 4, {"ep": 4}),
    "more ranks than kv heads, one norm over all": ("olmo3", 4, {"tp": 4}),
    "more ranks than kv heads, sinks": ("gpt_oss", 4, {"tp": 4, "ep": 2}),
    "recomputed latent attention": ("glm4_moe_lite", 4, {"tp": 2, "pp": 2, "ep": 2, "megatron": RECOMPUTED}),
    "recomputed gemma 4": ("gemma4_text", 4, {"tp": 2, "ep": 4, "megatron": RECOMPUTED}),
}
OF_MORE_FAMILIES = {
    f"{family}-{size}2": (family, 2, {size: 2})
    for family in (*MORE_FAMILIES, "gemma4_text")
    for size in ("tp", "pp", "ep")
    if size != "ep" or family in WITH_EXPERTS
}
CASES = (
    {
        f"{family}-{layout}": (family, count, settings)
        for family in FAMILIES
        for layout, (count, settings) in LAYOUTS.items()
    }
    | OPTIONS
    | OF_MORE_FAMILIES
)


@cache
def expected(folder):
    return by_transformers(folder, batches())


@pytest.fixture(scope="module")
def world_of(ranks, tiny_models):
    """Each rank's figures for every case with that many ranks. They share a world, since starting one takes long."""

    @cache
    def train(count):
        own = {name: (family, how) for name, (family, size, how) in CASES.items() if size == count}
        cases = {name: partial(by_tp, tiny_models(family), batches(), **how) for name, (family, how) in own.items()}
        return ranks(count, in_one_world, cases)

    return train


@pytest.mark.parametrize("case", CASES)
def test_no_layout_or_option_changes_the_gradient(world_of, tiny_models, case):
    family, count, _ = CASES[case]
    for figures in world_of(count):
        assert figures[case] == pytest.approx(expected(tiny_models(family)), rel=1e-4)


def test_a_dense_first_layer_may_stand_before_the_experts(ranks, tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", mlp_only_layers=[0])
    figures, _ = ranks(2, by_tp, folder, batches(), tp=2, ep=2)
    assert figures == pytest.approx(expected(folder), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("glm4_moe_lite", {"mlp_layer_types": ["dense"] * 4}), ("gemma4_text", {"enable_moe_block": False})],
)
def test_a_family_with_experts_may_have_none_and_then_no_sequence_parallelism(ranks, tmp_path, family, changes):
    folder = save_model(tmp_path, family, **changes)
    figures, _ = ranks(2, by_tp, folder, batches(), tp=2)
    assert figures == pytest.approx(expected(folder), rel=1e-4)


@pytest.mark.parametrize(("family", "settings"), [("qwen3", {}), ("qwen3_moe", {"ep": 2}), ("gpt_oss", {"ep": 2})])
def test_a_rank_may_have_no_work(ranks, tiny_models, family, settings):
    steps = [[groups[0][1:]] for groups in batches()]
    figures, _ = ranks(2, by_tp, tiny_models(family), steps, **settings)
    assert figures == pytest.approx(by_transformers(tiny_models(family), steps), rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_bfloat16_has_the_loss_within_one_percent_and_the_norm_within_five(ranks, tiny_models, family):
    figures, _ = ranks(2, by_tp, tiny_models(family), batches(), tp=2, precision="bfloat16")
    assert figures[0::2] == pytest.approx(expected(tiny_models(family))[0::2], rel=1e-2)
    assert figures[1::2] == pytest.approx(expected(tiny_models(family))[1::2], rel=5e-2)
    assert figures != pytest.approx(expected(tiny_models(family)), rel=1e-5)
