"""``policy.generation.vllm_kwargs``: which of vLLM's arguments a config may give, and how they join tp's own."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tp.config.problems import show
from tp.config.schema import Finding
from tp.config.vllm_source import Fields, choices, config_fields, engine_fields, least
from tp.errors import closest

_CFG = "policy.generation.vllm_cfg"
_REFUSED = {
    # tp has a key for these.
    "model | model_weights | hf_config_path | config_format | revision | code_revision | download_dir | hf_token": (
        "vLLM takes the trainer's model; set policy.model_name"
    ),
    r"tokenizer\w* | skip_tokenizer_init | chat_template": "tp makes the tokens itself; set policy.tokenizer",
    "hf_overrides": "vLLM computes the model that is trained; set policy.hf_config_overrides",
    "dtype": "vLLM computes in the trainer's precision; set policy.precision",
    "max_model_len": "vLLM takes the trainer's length; set policy.max_total_sequence_length",
    "seed": "tp seeds each request; set the method's seed, such as grpo.seed",
    "tensor_parallel_size": f"tp divides the ranks among the engines; set {_CFG}.tensor_parallel_size",
    "gpu_memory_utilization": f"tp plans the GPU's memory; set {_CFG}.gpu_memory_utilization",
    "temperature | top_p | top_k | max_(new_)?tokens | stop | stop_strings | stop_token_ids": (
        "that belongs to a request; set it under policy.generation"
    ),
    "enable_return_routed_experts | aux_output_config": "tp has a key for it; set policy.router_replay.enabled",
    "enforce_eager": f"tp has a key for it; set {_CFG}.enforce_eager",
    r"\w*lora\w*": "vLLM takes the trainer's adapter; set policy.lora_cfg",
    r"(override_)?generation_config | logits_processors | watermark_config | diffusion_config": (
        "the trainer would not know what was sampled from; set temperature, top_p and top_k under policy.generation"
    ),
    # These would part vLLM's log-probs from the trainer's.
    "logprobs_mode | max_logprobs": "tp needs each sampled token's log-prob after temperature and before top-p",
    r"\w*quantization\w* | kv_cache_dtype\w+ | mamba\w*_cache_dtype | [\w.]*(stochastic|philox)_round\w+"
    r"| attention_config\.use_prefill_query_quantization": (
        "with other rounding vLLM would not sample from the model that is trained; remove it"
    ),
    r"model_class_overrides | model_impl | trust_remote_code | runner | convert | pooler_config"
    r"| disable_sliding_window | kv_sharing_fast_prefill | swa_bounded_replay | \w*replayssm\w* | engram_config"
    r"| attention_config\.use_non_causal": ("vLLM would not compute the model that is trained; remove it"),
    r"speculative_config | spec_\w+": "tp neither updates a draft model nor tempers its logits; remove it",
    # tp runs the engine.
    r"load_format | safetensors_\w+ | model_loader_extra_config | ignore_patterns | pt_load_map_location"
    r"| use_tqdm_on_load | max_parallel_loading_workers | weight_transfer_config | (cpu_)?offload_\w+": (
        "tp hands vLLM its weights, and updates them on the device; remove it"
    ),
    r"\w*(pipeline|data|context|expert)_parallel\w* | (dcp|cp|dp|dbo|eplb|elastic_ep)_\w+ | all2all_backend"
    r"| enable_(hc_sp | ep_weight_filter | elastic_ep | dbo | eplb | batch_sharded_sampling) | ubatch_size"
    r"| expert_placement_strategy | disable_nccl_for_dp_synchronization": (
        f"tp splits an engine by tensor parallelism only; set {_CFG}.tensor_parallel_size"
    ),
    r"distributed_executor_backend | master_\w+ | nnodes | node_rank | device_ids | numa_\w+ | ray_\w+ | worker_\w+"
    r"| \w*fault_tolerance\w* | enable_shm_tensor_arena | shutdown_timeout": (
        "vLLM runs inside tp's own ranks; remove it"
    ),
    r"\w*sleep\w* | enable_cumem_allocator | enable_nccl_comm_suspend": (
        "tp decides when vLLM gives up its memory; remove it"
    ),
    r"scheduling_policy | scheduler_cls | stream_interval | max_num_queued_\w+ | prefill_schedule_interval": (
        "tp queues the requests, alike on all ranks of an engine; remove it"
    ),
    r"kv_(transfer|events)_config | kv_offloading_\w+ | ec_\w+": (
        "a cache outside the engine would outlive a weight update; remove it"
    ),
    # These would do nothing.
    r"(\w+_)?mm_\w+ | \w*media\w* | video_\w+ | language_model_only | enable_prompt_embeds | io_processor_plugin"
    r"| renderer_num_workers": "tp sends vLLM only the token ids of text, so it would do nothing; remove it",
    r"served_model_name | tokens_only | reasoning_\w+ | structured_outputs_config | enable_trace_replay"
    r"| return_sampling_mask | profiler_config | \w*metrics\w*"
    r"| custom_histogram_buckets | otlp_\w+ | collect_detailed_traces | aggregate_engine_logging": (
        "tp never asks vLLM for what this adjusts, so it would do nothing; remove it"
    ),
    "logging_config | log_level | log_config_file": "tp sets vLLM's logging up; export VLLM_LOGGING_LEVEL instead",
}
"""Patterns of whole names, each with the reason and the fix."""
_PLAIN_TYPES: dict[str, list[type]] = {
    "int": [int],
    "float": [int, float],
    "bool": [bool],
    "str": [str],
    "None": [type(None)],
}


def refusal(name: str) -> str | None:
    """Why a config may not give vLLM this argument."""
    return next((why for pattern, why in _REFUSED.items() if re.fullmatch(pattern, name, re.VERBOSE)), None)


def faults(kwargs: Mapping[str, Any]) -> Iterator[Finding]:
    """Where vLLM is not installed, as on some login nodes, unknown names are left for the job's own check."""
    for name, value in kwargs.items():
        if "." in name:
            yield Finding(name, "vLLM takes no dotted names; write a mapping in a mapping")
        else:
            yield from _faults(name, value, engine_fields())


def merged(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The given values win. Mappings merge at any depth."""
    joined = dict(own)
    for name, value in given.items():
        # Also where tp has none, this copies the mapping, which vLLM may change.
        joined[name] = merged(own.get(name, {}), value) if isinstance(value, Mapping) else value
    return joined


def _faults(key: str, value: Any, fields: Fields | None) -> Iterator[Finding]:
    """vLLM itself drops an unknown key of ``compilation_config`` or ``attention_config`` without a word."""
    name = key.rpartition(".")[2]
    if why := refusal(key):
        yield Finding(key, why)
    elif key == "kv_cache_dtype" and value != "auto":
        yield Finding(key, "a cache in another precision parts vLLM's log-probs from the trainer's; remove it")
    elif fields is None:
        return
    elif name not in fields:
        close = closest(name, fields)
        fix = f"did you mean {close}?" if close else "remove it"
        yield Finding(key, f"the installed vLLM has no such argument; {fix}")
    elif inner_fields := config_fields(fields[name]):
        if isinstance(value, Mapping):
            for inner_name, inner_value in value.items():
                yield from _faults(f"{key}.{inner_name}", inner_value, inner_fields)
        else:
            yield Finding(key, f"{show(value)} is not a mapping; give the keys of vLLM's {fields[name]}")
    elif not _fits(value, fields[name]):
        yield Finding(key, f"vLLM does not take {show(value)} here; give a value of type {fields[name]}")
    elif type(value) is int and (bound := least(name)) is not None and value < bound:
        yield Finding(key, f"vLLM does not take {value} here; give at least {bound}")
    elif isinstance(value, str) and (words := choices(fields[name])) and value.lower() not in map(str.lower, words):
        yield Finding(key, f"vLLM does not take {show(value)} here; give one of {', '.join(words)}")


def _fits(value: Any, annotation: str) -> bool:
    """vLLM checks the types that are not plain when it starts."""
    names = annotation.split(" | ")
    if not all(name in _PLAIN_TYPES for name in names):
        return True
    return any(type(value) in _PLAIN_TYPES[name] for name in names)
