"""Each patch to a dependency has a reason. Where one of these fails after an upgrade, remove that patch."""

import inspect
import re
from importlib.metadata import distribution

import pytest


def source(package, file):
    return distribution(package).locate_file(file).read_text()


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("pipeline_parallel/schedules.py", 'torch.zeros([], dtype=torch.int, device="cuda")'),
        ("optimizer/clip_grads.py", "param.grad.type() == 'torch.cuda.FloatTensor'"),
        ("optimizer/__init__.py", "if USING_PYTORCH_OPTIMIZER:"),
        ("tensor_parallel/layers.py", "device=torch.cuda.current_device()"),
        ("tensor_parallel/layers.py", "if config.gradient_accumulation_fusion and not _grad_accum_fusion_available:"),
        ("tensor_parallel/layers.py", "Here we rely on CUDA_DEVICE_MAX_CONNECTIONS=1"),
        ("utils.py", "l2_reduced = torch.norm(torch.tensor(l2))"),
        ("transformer/moe/token_dispatcher.py", "self.probs = probs"),
        ("transformer/moe/moe_utils.py", "output_tokens.scatter_add_("),
        ("transformer/transformer_block.py", "self.input_tensor = input_tensor"),
        ("tensor_parallel/layers.py", "get_global_memory_buffer().get_tensor("),
        ("pipeline_parallel/p2p_communication.py", "recv_prev_shape_tensor.tolist()"),
        ("optimizer/__init__.py", "torch.distributed.all_gather_object(gathered_params_key, params_key)"),
        ("dist_checkpointing/strategies/filesystem_async.py", ".Manager()"),
    ],
)
def test_megatron_still_assumes_it(file, reason):
    assert reason in source("megatron-core", f"megatron/core/{file}")


def test_megatron_still_reduces_and_gathers_buckets_with_one_replica():
    text = source("megatron-core", "megatron/core/distributed/param_and_grad_buffer.py")
    assert "= dist_reduce_scatter_func(" in text and " dist_all_gather_func(" in text
    assert not re.search(r"(world_size|instance_size|group_size|group\.size\(\)) *(==|!=|>|<=) *1\b", text)


def copied_by_gloo():
    """Whether each collective copies a bucket that is its own result."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    bucket, copied = torch.ones(8), []
    for collective in (dist.reduce_scatter_tensor, dist.all_gather_into_tensor):
        with torch.autograd.profiler.profile() as profile:
            collective(bucket, bucket)
        copied.append(any(event.name == "aten::copy_" for event in profile.function_events))
    return copied


@pytest.mark.slow
def test_gloo_still_copies_with_one_rank(ranks):
    assert ranks(1, copied_by_gloo) == [[True, True]]


def vllm_unpatched():
    import torch
    from vllm.utils.cpu_triton_utils import _compute_slot_mapping_kernel_impl

    ops = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("_C::cpu_attention")]
    return ops, list(inspect.signature(_compute_slot_mapping_kernel_impl).parameters)


@pytest.mark.slow
def test_vllms_wheel_still_lacks_cpu_kernels_and_has_the_stale_fallback(ranks):
    ((ops, arguments),) = ranks(1, vllm_unpatched)
    assert ops == []
    assert "block_size" in arguments  # which the kernel that it stands in for no longer takes


def test_vllms_cpu_attention_still_asks_for_blocks_of_32():
    text = source("vllm", "vllm/v1/attention/backends/cpu_attn.py")
    assert re.search(r"def get_supported_kernel_block_sizes\(.*\n +return \[MultipleOf\(32\)\]\n", text)


def cpu_product_unpatched():
    """The operations of vLLM's own product for one token, in a layer that it has prepared."""
    import torch
    from vllm.model_executor.layers import utils

    layer = torch.nn.Linear(256, 256, bias=False).requires_grad_(False)
    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    with torch.autograd.profiler.profile() as profile:
        utils.cpu_unquantized_gemm(layer, torch.ones(1, 256), layer.weight)
    return {event.name for event in profile.function_events}


@pytest.mark.slow
def test_vllms_cpu_product_still_takes_weights_that_are_not_packed(ranks):
    (operations,) = ranks(1, cpu_product_unpatched)
    assert "aten::linear" in operations


def test_vllms_cpu_worker_still_ignores_sleep():
    text = source("vllm", "vllm/v1/worker/cpu_worker.py")
    assert re.search(r'def sleep\(.*\n +logger.warning\("sleep mode is not supported on CPU.*\n +pass\n', text)


def test_vllms_qwen3_5_still_imports_image_processors():
    assert "image_processing_qwen2_vl import" in source("vllm", "vllm/model_executor/models/qwen3_vl.py")


def test_vllms_qwen2_still_ignores_head_dim():
    text = source("vllm", "vllm/model_executor/models/qwen2.py")
    assert "self.head_dim = hidden_size // self.total_num_heads" in text


def test_vllms_qwen3_moe_still_rounds_its_routers_logits():
    gate = re.search(
        r"self.gate = GateLinear\((.*?)\n        \)", source("vllm", "vllm/model_executor/models/qwen3_moe.py"), re.S
    )
    assert "out_dtype" not in gate[1]


def test_fla_still_turns_to_tilelang_unless_told():
    assert "env_var = 'FLA_TILELANG'" in source("fla-core", "fla/backends.py")


def test_vllms_cpu_lora_still_indexes_its_weights_by_token():
    assert "lora_b_weights[lora_indices_tensor]" in source("vllm", "vllm/lora/ops/torch_ops/lora_ops.py")


def test_vllm_still_takes_triton_experts_under_lora_on_any_device():
    text = source("vllm", "vllm/model_executor/layers/fused_moe/oracle/unquantized.py")
    assert re.search(r"\n    if moe_config.is_lora_enabled:\n", text)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("transformers/generation/candidate_generator.py", "\nif is_sklearn_available():"),
        ("vllm/multimodal/audio.py", "\ntry:\n    import scipy.signal"),
        ("vllm/distributed/parallel_state.py", "gc.unfreeze()"),
    ],
)
def test_a_dependency_still_slows_a_ranks_start_or_end(file, reason):
    assert reason in source(file.partition("/")[0], file)


def test_vllms_models_still_load_stacked_experts_one_by_one():
    text = source("vllm", "vllm/model_executor/layers/fused_moe/routed_experts.py")
    assert "loaded_experts = experts_shard.unbind()" in text
