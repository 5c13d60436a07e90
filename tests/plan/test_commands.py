"""`tp plan`, and what `tp validate` and `tp submit` do with a plan."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tp.cluster import sbatch
from tp.config.schema import Context
from tp.inspection.inspector import Inspector
from tp.models import hub
from tp.node import worker
from tp.node.placement import Placement
from tp.runs.metrics import MetricsWriter
from tp.runs.run import Run

DOCS = Path(__file__).parents[2] / "docs"
TP, PP = (f"policy.megatron_cfg.{kind}_model_parallel_size" for kind in ("tensor", "pipeline"))
LLAMA = ("--model", "meta-llama/Llama-3.1-70B-Instruct")
EIGHT_B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 150000,
    "max_position_embeddings": 32768,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, experiment):
    """An empty cache, no downloads, a large disk, and the experiment x."""

    def refuse(name, file, revision):
        raise AssertionError(f"asked the hub for {file} of {name}")

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "_fetch_optional", refuse)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**50))
    experiment()


@pytest.fixture
def queued(monkeypatch, lab):
    """Flags for a job whose submission stops short of Slurm, on a model of 8B that has only its config."""
    monkeypatch.setattr(sbatch, "sbatch", lambda script: "7")
    monkeypatch.setattr(sbatch, "forecast", lambda script: sbatch.Forecast())
    monkeypatch.setattr(shutil, "which", lambda name: name)
    (model := lab.root / "model").mkdir()
    (model / "config.json").write_text(json.dumps(EIGHT_B))
    (model / "model.safetensors").touch()
    monkeypatch.setattr(Inspector, "inspect", lambda _, variants: [[] for _ in variants])
    (lab.root / "rows.jsonl").write_text('{"question": "1+1?", "answer": "2"}\n')
    return "--model", model, "--train-data", "rows.jsonl"


def planned(tp, profile, *flags, name="x"):
    return tp("plan", name, "--profile", profile, "--json", *flags).json()


def test_more_gpus_are_only_another_profile(tp):
    for count in (4, 16, 64):
        plan = planned(tp, f"h200:{count}", "--model", "Qwen/Qwen3-8B")
        layout, memory = plan["layout"], plan["memory_gib"]
        assert (plan["parameters"], plan["verdict"], set(layout)) == (8_190_735_360, "fits", {"tp", "pp", "dp", "ep"})
        assert layout["tp"] * layout["pp"] * layout["dp"] == count
        assert memory["total"] == max(phase["total"] for phase in plan["phases"].values()) < 0.85 * 140
        # 2 bytes a weight, 4 a gradient and 12 for Adam. Norms are whole on every TP rank.
        share = plan["parameters"] / layout["tp"] / layout["pp"] / 2**30
        expected = [2 * share, 4 * share, 12 * share / layout["dp"]]
        assert [memory[part] for part in ("weights", "gradients", "optimizer")] == pytest.approx(expected, rel=0.01)
        assert plan["phases"]["sample"]["gradients"] == plan["phases"]["train"]["kv_cache"] == 0


def test_the_method_decides_what_is_held(tp, experiment):
    experiment(name="sft", method="sft")
    experiment(name="dpo", method="dpo")
    grpo, sft, dpo = (planned(tp, "h200:1", name=name)["memory_gib"] for name in ("x", "sft", "dpo"))
    kl = planned(tp, "h200:1", "-s", "grpo.kl_coef=0.1")["memory_gib"]
    lora = planned(tp, "h200:1", "-s", "policy.lora_cfg.enabled=true", name="dpo")["memory_gib"]
    assert (grpo["reference"], sft["reference"], lora["reference"], sft["vllm_weights"]) == (0, 0, 0, 0)
    assert kl["reference"] == dpo["reference"] == grpo["vllm_weights"] == grpo["weights"]
    assert lora["optimizer"] < dpo["optimizer"] / 100


def test_a_profile_and_set_pin_values(tp, lab):
    (lab.root / "profiles/own.yaml").write_text(
        "inherits: h200\nconfig:\n  policy: {megatron_cfg: {pipeline_model_parallel_size: 2}}"
    )
    plan = planned(tp, "own:16", "-s", f"{TP}=2")
    assert (plan["layout"], plan["pinned"]) == ({"tp": 2, "pp": 2, "dp": 4, "ep": 1}, [TP, PP])
    assert planned(tp, "own:16", "-s", f"{PP}=auto")["pinned"] == []


def test_on_a_cpu_auto_is_data_parallelism_and_too_little_ram_is_a_warning(tp):
    result = tp("plan", "x", "--profile", "cpu:4", "--json")
    assert result.json()["layout"] == {"tp": 1, "pp": 1, "dp": 4, "ep": 1}
    assert "warning" in result.err and "memory_per_device" in result.err


@pytest.mark.parametrize("command", ["validate", "plan", "rehearse", "submit", "sweep -g grpo.seed=1,2"])
def test_70b_on_one_gpu_is_refused_with_a_profile_that_fits(tp, lab, command):
    code, _, err = tp(*command.split(), "x", "--profile", "h200:1", *LLAMA)
    assert code == 2 and "which has 140 GiB" in err
    assert not list(lab.runs.glob("x*"))
    assert tp("validate", "x", "--profile", re.search(r"smallest that fits is (h200:\d+)", err)[1], *LLAMA) == (
        0,
        "",
        "",
    )


@pytest.mark.slow
def test_the_refusal_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tp", "validate", "x", "--profile", "h200:1", *LLAMA]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert not re.findall(r"\| +(torch|transformers|huggingface_hub|numpy|rich)$", done.stderr, re.M)


def test_no_validate_submits_it_all_the_same(tp):
    assert tp("submit", "x", "--profile", "h200:1", *LLAMA, "--no-validate", "--dry-run").code == 0


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (f"h200:8 -s {TP}=8", 2, "does not divide this model's heads; choose from [1, 2, 4]"),
        (f"h200:32 -s {PP}=32", 2, "more than this model's 28 layers"),
        ("h200:8 -s policy.megatron_cfg.num_layers_in_first_pipeline_stage=3", 2, "pipeline_model_parallel_size too"),
        ("h200:24 --model Qwen/Qwen3-30B-A3B -s policy.megatron_cfg.expert_model_parallel_size=3", 2, "128 experts"),
        ("h200:8 -s policy.train_global_batch_size=100", 2, "not divisible by 100"),
        (f"h200:8 -s {TP}=atuo", 2, "must be a whole number or auto"),
        (f"h200:8 --model Qwen/Qwen3-32B -s {TP}=1 -s {PP}=1", 2, f"it fits here with {TP} at auto"),
        (f"h200:1 --model Qwen/Qwen3-32B -s {TP}=1 -s {PP}=1", 2, f"with {TP} and {PP} at auto it fits h200:8"),
        ("h200:8 -s policy.generation.vllm_cfg.gpu_memory_utilization=0.02", 2, "leaves vLLM no room"),
        ("h200:8 -s policy.max_total_sequence_length=100000000", 2, "lower policy.max_total_sequence_length"),
        ("h200:1 --model Qwen/Qwen3-8B", 2, "the smallest that fits is h200:2"),
        ("h100:1 --model Qwen/Qwen3-4B", 0, "a close call; the smallest that fits is h100:2"),
        (f"h200:16 --model Qwen/Qwen3-8B -s {TP}=16", 0, "spans nodes of 8 GPUs"),
        (f"h200:64 -s grpo.num_prompts_per_step=1 -s {TP}=1 -s {PP}=1", 0, "a batch of 16 leaves some replicas"),
    ],
)
def test_refusals_and_warnings(tp, flags, code, words):
    result = tp("validate", "x", "--profile", *flags.split())
    assert (result.code, len(result.err.splitlines()), "warning" in result.err) == (code, 1, code == 0)
    assert words in result.err


def test_what_cannot_be_planned_here_still_validates(tp, lab, experiment):
    (lab.root / "profiles/bare.yaml").write_text("devices_per_node: 4")
    experiment("policy: {max_total_sequence_length: '${oc.env:LENGTH}'}", name="later")
    for name, profile, words in (("x", "bare", "set device_memory_gib"), ("later", "h200", "known only on the node")):
        assert tp("validate", name, "--profile", profile) == (0, "", "")
        assert words in (result := tp("plan", name, "--profile", profile, "--model", "Qwen/Qwen3-8B")).err
        assert result.code == 2
    code, _, err = tp("validate", "x", "--profile", "h200:1", "--model", "someone/unknown")
    assert code == 0 and err.startswith("note: someone/unknown is unchecked")
    assert "say where to run" in tp("plan", "x").err


def test_an_unknown_model_is_refused_before_its_weights_are_downloaded(tp, queued, monkeypatch, tmp_path):
    repository, asked = tmp_path / "hub/models--someone--large", []

    def download(name, file, revision):
        asked.append(file)
        for path, text in (("refs/main", "abc"), (f"snapshots/abc/{file}", json.dumps(EIGHT_B))):
            (repository / path).parent.mkdir(parents=True)
            (repository / path).write_text(text)
        return repository / path

    monkeypatch.setattr(hub, "_fetch_optional", download)
    code, _, err = tp("submit", "x", "--profile", "h100:1", "--model", "someone/large")
    assert (code, asked, "the smallest that fits" in err) == (2, ["config.json"], True)


def test_a_full_cache_needs_no_network(tmp_path):
    (folder := tmp_path / "hub/models--a--b/snapshots/abc").mkdir(parents=True)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text("abc")
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"):
        (folder / file).write_text("{}")
    context = Context(tmp_path, tmp_path)
    assert hub.fetch_tokenizer("a/b", context) == hub.fetch_config("a/b", context) == folder


def test_the_ranks_get_the_stored_choice_and_status_shows_the_memory(tp, queued, monkeypatch):
    plan = planned(tp, "h100:16", *queued)
    run = Run(Path(tp("submit", "x", "--profile", "h100:16", *queued, "--json").json()["dir"]))
    assert (run.launch.plan["layout"], run.launch.plan["memory_gib"]) == (plan["layout"], plan["memory_gib"]["total"])
    # What a requeued job finds is what counts, and not what the planner would choose by then.
    stored = run.launch.plan | {"choice": run.launch.plan["choice"] | {"tp": 2, "pp": 8, "tokens": 777}}
    run.save(run.record.but(launches=(run.launch.but(plan=stored),)))
    monkeypatch.setenv("TP_PULSE", "unused")
    monkeypatch.setattr(worker, "load", lambda entry: None)
    monkeypatch.setenv("WORLD_SIZE", "16")  # the worker sets it, and later tests would inherit that
    run.attempt(0).create()
    policy = worker._prepare(run, run.attempt(0), Placement(0, 0, 16, 8, "node", "node"))[1].config.policy
    assert (policy.megatron_cfg.layout(16).pp, policy.sequence_packing.train_mb_tokens) == (8, 777)

    MetricsWriter(run.dir).log(1, {"perf/peak_memory_gib": 51.0, "perf/predicted_memory_gib": 48.5})
    monkeypatch.setattr("tp.cluster.slurm.call", lambda *command, **options: "")
    assert "peak 51.0 GiB, predicted 48.5 GiB" in tp("job", "status", run.id).out
    assert tp("job", "status", run.id, "--json").json()["layout"] == plan["layout"]
    assert tp("job", "resume", run.id).code == 0
    assert Run(run.dir).launch.plan == stored
    assert tp("job", "resume", run.id, "--profile", "h100:1").code == 2
    assert tp("job", "resume", run.id, "--profile", "h200:8").code == 0
    assert Run(run.dir).launch.plan["layout"] == planned(tp, "h200:8", *queued)["layout"]


def test_submit_warns_of_a_small_disk(tp, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000 * 2**30))
    submit = ("submit", "x", "--profile", "h200:32", *LLAMA, "--dry-run")
    # 12 bytes a parameter, for the best three, the latest, and the one that is being written.
    assert f"checkpoints may take {5 * 12 * 70_553_706_496 / 2**30:,.0f} GiB" in tp(*submit).err
    no_warm_up = ("-s", "policy.megatron_cfg.scheduler.lr_warmup_iters=0")  # it would last all of the 10 steps
    for setting in ("checkpointing.enabled=false", "grpo.max_num_steps=10", "policy.lora_cfg.enabled=true"):
        code, _, err = tp(*submit, *no_warm_up, "-s", setting)
        assert (code, err) == (0, "")


def test_the_manual(tp, experiment):
    experiment(name="my-grpo")
    examples = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", (DOCS / "plan.md").read_text(), re.M | re.S)
    assert examples
    for command, shown in examples:
        _, out, err = tp(*shlex.split(command)[1:])
        assert out + err == shown


POOL = ("--profile", "train=h200:4", "--profile", "rollout=h200:12")


def test_a_pool_is_planned_apart_from_the_trainer(tp):
    found = tp("plan", "x", *POOL, "--model", "Qwen/Qwen3-8B", "--json").json()
    layout, phases = found["layout"], found["phases"]
    assert layout["tp"] * layout["pp"] * layout["dp"] == 4
    assert phases["sample"]["weights"] == phases["sample"]["optimizer"] == phases["train"]["kv_cache"] == 0
    assert phases["sample"]["total"] > 0.8 * found["device_memory_gib"]
    assert "  vLLM engine     ·   ·   ·   ·   0   1   2   3\n" in tp("plan", "x", *POOL).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--profile", "h200:8"), "needs a rollout pool"),
        ((*POOL, "-s", "loss_fn.use_importance_sampling_correction=false"), "set it to true"),
        ((*POOL, "-s", f"{TP}=8"), "needs a multiple of 8 devices"),
    ],
)
def test_async_grpo_is_checked_before_the_queue(tp, arguments, message):
    result = tp("validate", "x", "-s", "grpo.async_grpo.enabled=true", *arguments)
    assert result.code == 2 and message in result.err


def test_async_grpo_takes_dynamic_sampling(tp):
    settings = ("-s", "grpo.async_grpo.enabled=true", "-s", "grpo.use_dynamic_sampling=true")
    assert tp("validate", "x", *POOL, *settings) == (0, "", "")


def test_offloading_is_said_to_do_nothing_with_a_pool(tp):
    result = tp("validate", "x", *POOL, "-s", "policy.generation.offload_optimizer=true")
    assert result.code == 0 and "does nothing with a rollout pool" in result.err


def test_a_method_that_does_not_sample_refuses_a_pool(tp):
    tp("new", "y", "--method", "sft")
    result = tp("validate", "y", *POOL)
    assert result.code == 2 and "no use for a rollout pool" in result.err
