"""`policy.generation.vllm_kwargs`, from `tp validate` to vLLM's own config."""

import json
import subprocess
import sys

import pytest

from tests.support.jobs import grpo_config
from tp.config import vllm_kwargs
from tp.config.vllm_source import config_fields, engine_fields
from tp.results.settings import EvalPolicy, _inherited
from tp.results.tasks import Evaluation, Subject

KEY = "policy.generation.vllm_kwargs"
ACCEPTED = """
    additional_config async_scheduling attention_backend attention_config block_size compilation_config
    cpu_distributed_timeout_seconds cudagraph_capture_sizes disable_cascade_attn disable_custom_all_reduce
    disable_hybrid_kv_cache_manager disable_log_stats distributed_timeout_seconds enable_chunked_prefill
    enable_flashinfer_autotune enable_layerwise_nvtx_tracing enable_logging_iteration_details
    enable_mamba_shared_prefix_checkpoint enable_prefix_caching fail_on_environ_validation gdn_prefill_backend
    ir_op_priority jit_monitor_mode jit_monitor_verbose kda_decode_backend kda_prefill_backend kernel_config
    kv_cache_dtype kv_cache_memory_bytes linear_backend long_prefill_token_threshold
    long_prefill_token_threshold_adaptive mamba_backend mamba_block_size mamba_cache_mode mamba_config
    mamba_ssu_algorithm max_cudagraph_capture_size max_num_active_seqs max_num_batched_tokens max_num_scheduled_tokens
    max_num_seqs moe_backend num_gpu_blocks_override optimization_level performance_mode prefix_cache_retention_interval
    prefix_caching_hash_algo prefix_match_unit scheduler_reserve_full_isl sparse_indexer_topk_backend use_fp64_gumbel
    watermark
"""


def test_each_argument_of_the_installed_vllm_is_refused_or_known_to_be_safe():
    assert {name for name in engine_fields() if not vllm_kwargs.refusal(name)} == set(ACCEPTED.split())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("dtype: float16", "dtype: vLLM computes in the trainer's precision; set policy.precision"),
        ("tensor_parallel_size: 2", "set policy.generation.vllm_cfg.tensor_parallel_size"),
        ("temperature: 0.5", "set it under policy.generation"),
        ("enable_lora: true", "set policy.lora_cfg"),
        ("kv_cache_dtype: fp8", "kv_cache_dtype: a cache in another precision"),
        ("speculative_config: {method: ngram}", "speculative_config: tp neither updates a draft model"),
        ("attention_config: {use_non_causal: true}", "use_non_causal: vLLM would not compute the model"),
        ("max_num_seq: 8", "max_num_seq: the installed vLLM has no such argument; did you mean max_num_seqs?"),
        ("compilation_config: {pass_config: {fuse_allreduce_rm: true}}", "did you mean fuse_allreduce_rms?"),
        ("compilation_config: 3", "3 is not a mapping"),
        ("max_num_seqs: many", "give a value of type int | None"),
        ("max_num_seqs: 0", "give at least 1"),
        ("block_size: 0", "give at least 1"),
        ("performance_mode: fast", "give one of balanced, interactivity, throughput"),
        ("compilation_config: {cudagraph_mode: FOO}", "give one of NONE, PIECEWISE, FULL,"),
    ],
)
def test_validate_refuses(tp, experiment, given, said):
    experiment(f"policy: {{generation: {{vllm_kwargs: {{{given}}}}}}}")
    code, _, err = tp("validate", "x")
    assert code == 2
    assert said in err


def test_validate_accepts(tp, experiment):
    experiment("policy: {generation: {vllm_kwargs: {kv_cache_dtype: auto, compilation_config: {backend: eager}}}}")
    assert tp("validate", "x", "-s", f"{KEY}.max_num_seqs=8") == (0, "", "")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ([f"{KEY}.kv_cache_memory_bytes=1000000"], "overrules vllm_cfg.gpu_memory_utilization"),
        ([f"{KEY}.max_cudagraph_capture_size=8", "policy.generation.vllm_cfg.enforce_eager=true"], "compiles nothing"),
    ],
)
def test_validate_warns(tp, experiment, settings, said):
    experiment()
    code, _, err = tp("validate", "x", "--profile", "h200:8", *(f"-s{setting}" for setting in settings))
    assert code == 0
    assert said in err


def test_self_play_keeps_its_own_key_for_the_number_of_sequences(tp, experiment):
    experiment(method="reinforce")
    code, _, err = tp("validate", "x", "-s", f"{KEY}.max_num_seqs=8")
    assert code == 2
    assert err.count("derives it from a key of its own") == 1


def test_without_vllm_only_the_refusals_are_checked(monkeypatch):
    monkeypatch.setattr(vllm_kwargs, "engine_fields", lambda: None)
    assert [fault.key for fault in vllm_kwargs.faults({"seed": 1, "max_num_seq": 8})] == ["seed"]


def test_the_check_imports_no_engine():
    code = (
        "import sys; from tp.config.vllm_kwargs import faults; list(faults({'compilation_config': {'mode': 0}})); "
        "print(sorted({'torch', 'vllm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_an_evaluation_inherits_them():
    policy = {"model_name": "org/model", "generation": {"vllm_kwargs": {"max_num_seqs": 8}}}
    inherited = _inherited({"policy": policy}, Evaluation(subject=Subject(), lab="", overrides=("--data=x",)))
    assert EvalPolicy.model_validate(inherited["policy"]).generation.vllm_kwargs == {"max_num_seqs": 8}


def test_benchmark_tasks_take_those_of_the_run(tp, experiment, tiny_model, monkeypatch):
    made = experiment(method="grpo")
    config = grpo_config(made.lab.root, tiny_model, policy={"generation": {"vllm_kwargs": {"max_num_seqs": 8}}})
    made.config_file.write_text(json.dumps(config))
    monkeypatch.setattr("tp.launch.dispatch.Dispatch.queue", lambda *_, **__: None)
    run = tp("submit", "x", "--profile", "local", "--json").json()["dir"]
    assert Subject(run=run).vllm_kwargs() == {"max_num_seqs": 8}


def started_with(folder, kwargs):
    import dataclasses

    import torch
    from vllm import EngineArgs
    from vllm.config import CompilationConfig

    from tp.device import world
    from tp.device.colocation import Colocation
    from tp.inference.config import GenerationConfig
    from tp.inference.engine import Engine, EngineSetup
    from tp.models.shapes import read_shape

    model = {"model": folder, "tokenizer": None, "shape": read_shape(folder), "length": 32, "dtype": torch.float32}
    setup = EngineSetup(generation=GenerationConfig(vllm_kwargs=kwargs), device=world.start("cpu"), **model)
    config = Engine(setup, Colocation()).core.vllm_config
    names = [
        {field.name for field in dataclasses.fields(one) if field.init and not field.name.startswith("_")}
        for one in (EngineArgs, CompilationConfig)
    ]
    compilation = config.compilation_config
    values = (config.scheduler_config.max_num_seqs, config.cache_config.kv_cache_memory_bytes)
    return values, (compilation.custom_ops[0], compilation.cudagraph_copy_inputs), names


@pytest.fixture(scope="module")
def started(ranks, tiny_model):
    kwargs = {"max_num_seqs": 3, "kv_cache_memory_bytes": 1 << 22}
    return ranks(1, started_with, tiny_model, kwargs | {"compilation_config": {"cudagraph_copy_inputs": True}})[0]


@pytest.mark.slow
def test_they_reach_vllm_and_win_over_tps_own(started):
    assert started[0] == (3, 1 << 22)


@pytest.mark.slow
def test_a_mapping_merges_with_tps_own(started):
    assert started[1] == ("none", True)


@pytest.mark.slow
def test_the_names_read_from_the_source_are_vllms_own(started):
    assert started[2] == [set(engine_fields()), set(config_fields("CompilationConfig"))]
