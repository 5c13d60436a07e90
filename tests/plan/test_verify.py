"""`tp plan --verify`, on the reference jobs with fewer layers. benchmarks/full_size.py runs them whole."""

import json
from dataclasses import replace
from functools import partial

import pytest

from tp.models.shapes import shipped_shape
from tp.plan.search import plan
from tp.plan.workload import GIB, Hardware
from tp.rehearse.full_size.findings import Findings
from tp.rehearse.full_size.spec import VerifySpec
from tp.trainer.config import PolicyConfig

SIZES = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "ep": "expert_model_parallel_size"}
SIZES["cp"] = "context_parallel_size"
JOBS = {
    "Qwen3.5-9B": ("Qwen/Qwen3.5-9B", 4, 8, 16384, {"tp": 2, "pp": 1}),
    "Qwen3-30B-A3B": ("Qwen/Qwen3-30B-A3B", 4, 32, 16384, {"tp": 2, "pp": 1, "ep": 8}),
    "Qwen3-30B-A3B, recomputed": ("Qwen/Qwen3-30B-A3B", 4, 32, 65536, {"tp": 1, "pp": 1, "ep": 4, "recompute": True}),
    "Llama-3.1-70B": ("meta-llama/Llama-3.1-70B", 8, 64, 8192, {"tp": 8, "pp": 4}),
    "tied, two stages, an odd length": ("Qwen/Qwen3-1.7B", 4, 2, 5000, {"tp": 1, "pp": 2}),
    "Qwen3.5-35B-A3B at CP 4": ("Qwen/Qwen3.5-35B-A3B", 4, 16, 131072, {"tp": 2, "pp": 1, "ep": 8, "cp": 4}),
    "gpt-oss-20b": ("openai/gpt-oss-20b", 2, 8, 16384, {"tp": 1, "pp": 1, "ep": 4}),
    "Qwen3-32B at CP 4": ("Qwen/Qwen3-32B", 4, 32, 131072, {"tp": 8, "pp": 1, "cp": 4}),
    "GLM-4.7-Flash at CP 2": ("zai-org/GLM-4.7-Flash", 3, 2, 32768, {"tp": 1, "pp": 1, "ep": 2, "cp": 2}),
    "experts in float32": ("Qwen/Qwen3-30B-A3B", 2, 2, 4096, {"tp": 1, "pp": 1, "ep": 2, "precision": "float32"}),
}


def planned(model, layers, devices, length, settings, **more):
    shape = shipped_shape(model, num_hidden_layers=layers, **settings.get("shape", {}))
    settings = {"cp": 1} | settings
    megatron = {key: settings[name] for name, key in SIZES.items() if name in settings}
    megatron["activation_checkpointing"] = settings.get("recompute", False)
    given = {"model_name": model, "max_total_sequence_length": length, "megatron_cfg": megatron, **more}
    given |= {"sequence_packing": {"train_mb_tokens": length}, "precision": settings.get("precision", "auto")}
    work = PolicyConfig.model_validate(given).workload(shape)
    hardware = Hardware(device="cuda", devices=devices, per_node=min(8, devices), memory=140 * GIB)
    return plan(replace(work, new_tokens=length), hardware)


def observed(spec, rank, fault):
    from tp.rehearse.full_size.rank import observe

    if fault:
        fault(rank)
    return observe(spec, rank)


def verified(ranks, found, fault=None):
    spec = VerifySpec.of(found)
    return Findings(found, [ranks(1, observed, spec, rank, fault)[0] for rank in spec.ranks])


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_the_trainer_keeps_to_the_plan(ranks, job):
    findings = verified(ranks, planned(*JOBS[job]))
    assert findings.failures() == findings.warnings() == []
    for rank in findings.summary()["ranks"]:
        assert 0.9 * rank["planned_gib"] <= rank["peak_gib"] <= rank["planned_gib"]
        assert rank["left_gib"] < 0.001
        assert rank["collectives"] > 10


@pytest.mark.slow
def test_an_adapter_with_dropout_stays_under_the_plan(ranks):
    findings = verified(
        ranks, planned("Qwen/Qwen3-8B", 2, 2, 8192, {"tp": 2}, lora_cfg={"enabled": True, "dropout": 0.1})
    )
    assert findings.failures() == findings.warnings() == []


@pytest.mark.slow
def test_so_does_one_on_experts(ranks):
    lora = {"enabled": True, "dropout": 0.1, "target_modules": ["q_proj", "experts"]}
    findings = verified(ranks, planned("Qwen/Qwen3-30B-A3B", 2, 2, 16384, {"tp": 1, "pp": 1, "ep": 2}, lora_cfg=lora))
    assert findings.failures() == findings.warnings() == []


@pytest.mark.slow
def test_linear_attention_beside_a_narrow_mlp_keeps_to_the_plan(ranks):
    settings = {"recompute": True, "shape": {"intermediate_size": 4096, "vocab_size": 32000}}
    (rank,) = verified(ranks, planned("Qwen/Qwen3.5-9B", 4, 1, 65536, settings)).summary()["ranks"]
    assert 0.85 * rank["planned_gib"] <= rank["peak_gib"] <= rank["planned_gib"]


def branch_off_one_prompt(own, rank):
    from tp.rehearse.full_size import rank as verifier
    from tp.trainer.batch import Sample

    def micro_batch(spec, first_id):
        trained = [False] * 64 + [True] * (own + 1)
        return [Sample([first_id] * 64 + [i] * (own + 1), trained) for i in range((spec.tokens - 64) // own)]

    verifier._micro_batch = micro_batch


@pytest.mark.slow
@pytest.mark.parametrize("own", [8, 1000])
def test_the_states_of_linear_attentions_branches_stay_under_the_plan(ranks, own):
    findings = verified(ranks, planned("Qwen/Qwen3.5-9B", 4, 1, 16384, {}), partial(branch_off_one_prompt, own))
    assert findings.failures() == findings.warnings() == []


def keep_the_routers_output(rank):
    """As Megatron's own dispatcher does."""
    from tp.trainer.experts import Router

    forward = Router.forward

    def keeping(self, *arguments):
        self.kept = forward(self, *arguments)
        return self.kept

    Router.forward = keeping


@pytest.mark.slow
def test_it_catches_a_leak(ranks):
    findings = verified(ranks, planned("Qwen/Qwen3-30B-A3B", 4, 1, 65536, {"recompute": True}), keep_the_routers_output)
    assert findings.summary()["left_gib"] > 1
    assert "still holds" in findings.failures()[0]
    assert "more memory than planned" in findings.warnings()[0]


def drop_a_micro_batch(rank):
    from tp.trainer.balancing import BatchBalancer

    balance = BatchBalancer.balance

    def uneven(self, *arguments, **options):
        replica_batch = balance(self, *arguments, **options)
        return replace(replica_batch, micro_batches=replica_batch.micro_batches[: -1 if rank else None])

    BatchBalancer.balance = uneven


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [("Qwen/Qwen3-30B-A3B", {"tp": 1, "pp": 1, "ep": 2}, "alltoall"), ("Qwen/Qwen3-8B", {"pp": 2}, "to rank")],
    ids=["experts", "stages"],
)
def test_it_catches_ranks_that_would_hang(ranks, model, settings, words):
    findings = verified(ranks, planned(model, 2, 2, 1024, settings), drop_a_micro_batch)
    assert not findings.summary()["collectives_match"]
    assert words in findings.failures()[0]


def test_the_ranks_are_each_kind_of_stage_and_a_peer_in_each_group():
    assert VerifySpec.of(planned(*JOBS["Llama-3.1-70B"])).ranks == (0, 7, 8, 16, 32, 48)
    assert VerifySpec.of(planned(*JOBS["Qwen3-30B-A3B"])).ranks == (0, 1, 7, 24, 30)


@pytest.mark.slow
def test_the_command_needs_only_a_config(experiment, tp, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 2}
    (tmp_path / "model").mkdir()
    config = {"model_type": "qwen3", "vocab_size": 32000, "max_position_embeddings": 4096, **sizes}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    experiment()
    found = tp("plan", "x", "--profile", "h200:2", "--model", tmp_path / "model", "--verify", "--json").json()[
        "verified"
    ]
    assert 0.9 * found["planned_gib"] <= found["peak_gib"] <= found["planned_gib"]
    assert (found["left_gib"], found["collectives_match"]) == (0, True)


def test_a_cpu_profile_is_pointed_to_the_rehearsal(experiment, tp):
    experiment()
    code, _, err = tp("plan", "x", "--profile", "cpu:2", "--verify")
    assert code == 2 and "tp rehearse" in err
