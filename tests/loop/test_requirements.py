"""What a method declares is what is planned, rehearsed and loaded."""

import json
from pathlib import Path

import pytest

from tests.fixtures.models import save_model
from tests.support.jobs import SUMS, write_rows
from tp.errors import JobError
from tp.loop.models import vocabulary_fault
from tp.models.shapes import shipped_shape
from tp.plan.search import plan
from tp.plan.workload import GIB, Hardware, Workload

KEYS = """
class Data(tp.DataConfig):
    need = "conversations"

class Config({base}):
    mine: tp.LoopConfig = tp.LoopConfig()
    policy: tp.BatchedPolicyConfig
    data: Data
    checkpointing: tp.CheckpointingConfig = tp.CheckpointingConfig()
"""
REGISTER = """
@tp.hookimpl
def tp_recipes():
    return [tp.Recipe(name="mine/mine", summary="", schema="planted_mine:Config", run="planted_mine:run")]
"""


def manual():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    return page.split("### Several models")[1].split("```python")[1].split("```")[0]


@pytest.fixture
def method(plant, experiment, lab):
    def make(code, model, **settings):
        plant("mine", code + REGISTER)
        rows = write_rows(lab.root / "sums.jsonl", SUMS)
        experiment(
            json.dumps({"policy": {"model_name": str(model)}, "data": {"train": rows}} | settings), method="mine"
        )

    return make


def declaring(arguments):
    return (
        KEYS.format(base="tp.MethodConfig")
        + f"    def requirements(self):\n        return tp.Requirements(loop=self.mine, samples=512, {arguments})\n"
    )


def planned(tp, profile="h200:8"):
    return tp("plan", "x", "--profile", profile, "--json").json()


def test_a_declared_reference_is_planned(method, tp):
    method(declaring("reference=True"), "Qwen/Qwen3-8B")
    memory = planned(tp)["memory_gib"]
    assert memory["reference"] == memory["weights"] > 0


def test_a_method_that_declares_nothing_gets_room_for_a_reference(method, tp):
    method(KEYS.format(base="tp.Section"), "Qwen/Qwen3-8B")
    assert planned(tp)["memory_gib"]["reference"] > 0


def test_where_there_is_no_such_room_it_is_still_planned_and_warned_of(method, tp, lab):
    method(KEYS.format(base="tp.Section"), "Qwen/Qwen3-8B")
    (lab.root / "profiles/tight.yaml").write_text("{inherits: h200, device_memory_gib: 148}")
    code, _, err = tp("validate", "x", "--profile", "tight:1")
    assert code == 0
    assert "does not say whether it loads a reference model" in err


@pytest.mark.slow
def test_a_reference_that_was_not_planned_stops_the_job_with_the_cause():
    from tp.loop.placing import require_room_for_reference

    work = Workload(shape=shipped_shape("Qwen/Qwen3-8B"), length=1024, reference=True)
    with pytest.raises(JobError, match="loads a reference model"):
        require_room_for_reference(plan(work, Hardware(device="cuda", devices=1, per_node=1, memory=148 * GIB)))


def test_the_released_way_to_declare_still_counts(method, tp):
    demand = (
        "    def demand(self):\n        from tp.plan.workload import Demand\n        return Demand(reference=False)\n"
    )
    method(KEYS.format(base="tp.Section") + demand, "Qwen/Qwen3-8B")
    assert planned(tp)["memory_gib"]["reference"] == 0


def test_other_models_are_planned_and_limit_the_layout(method, tp):
    models = '{"teacher": tp.ModelSpec("Qwen/Qwen2.5-7B"), "critic": tp.ModelSpec("Qwen/Qwen3-1.7B", "scalar", 1e-5)}'
    method(declaring(f"models={models}"), "Qwen/Qwen3-8B")
    pinned = "policy.megatron_cfg.{}_model_parallel_size={}".format
    found = tp(
        "plan", "x", "--profile", "h200:8", "--json", "-s", pinned("tensor", 1), "-s", pinned("pipeline", 1)
    ).json()
    assert found["memory_gib"]["reference"] == pytest.approx(2 * 7.616e9 / GIB, rel=1e-3)
    assert found["memory_gib"]["gradients"] == pytest.approx(4 * (8.191e9 + 1.721e9) / GIB, rel=1e-3)
    assert found["checkpoint_gib"] == pytest.approx(12 * (8.191e9 + 1.721e9) / GIB, rel=1e-3)
    code, _, err = tp("validate", "x", "--profile", "h200:8", "-s", pinned("tensor", 8))  # the teacher has 28 heads
    assert code == 2
    assert "also suits the teacher" in err


def test_a_model_with_another_tokenizer_is_refused(tmp_path):
    for role, words in (("policy", "ab"), ("teacher", "ba")):
        (tmp_path / role).mkdir()
        vocabulary = {word: number for number, word in enumerate(words)}
        (tmp_path / role / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    assert "the teacher has another tokenizer" in vocabulary_fault("teacher", tmp_path / "policy", tmp_path / "teacher")


@pytest.mark.slow
def test_the_manuals_method_keeps_to_its_plan_at_full_width(method, tp, lab):
    for name, hidden in (("small", 2048), ("large", 8192)):
        config = {"model_type": "qwen3", "hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 151936}
        config |= {"num_hidden_layers": 4, "num_attention_heads": 16, "max_position_embeddings": 32768}
        (lab.root / name).mkdir()
        (lab.root / name / "config.json").write_text(json.dumps(config))
    method(manual(), lab.root / "small", teacher=str(lab.root / "large"))
    stages = "policy.megatron_cfg.pipeline_model_parallel_size=2"
    found = tp("plan", "x", "--profile", "h200:2", "-s", stages, "--verify", "--json").json()["verified"]
    assert found["collectives_match"]
    assert 0.8 * found["planned_gib"] <= found["peak_gib"] <= found["planned_gib"]


@pytest.mark.slow
def test_the_manuals_method_is_rehearsed(method, tp, tiny_model, tmp_path):
    method(manual(), tiny_model, teacher=str(save_model(tmp_path / "teacher", "llama")))
    code, out, err = tp("rehearse", "x")
    assert code == 0, out + err
    assert "stands in for the teacher" in out
    assert "went on from the checkpoint" in out
