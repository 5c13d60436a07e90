"""Each patch to a dependency has a reason. Where one of these fails after an upgrade, remove that patch."""

import inspect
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
        ("transformer/moe/token_dispatcher.py", "cuda_dtoh_stream = torch.cuda.Stream()"),
        ("dist_checkpointing/strategies/filesystem_async.py", ".Manager()"),
    ],
)
def test_megatron_still_assumes_it(file, reason):
    assert reason in source("megatron-core", f"megatron/core/{file}")


def test_megatrons_router_still_lacks_a_name_without_transformer_engine():
    text = source("megatron-core", "megatron/core/transformer/moe/moe_utils.py")
    assert "if te_general_gemm is not None" in text and "te_general_gemm = None" not in text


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


def test_vllms_qwen3_5_still_imports_image_processors():
    assert "image_processing_qwen2_vl import" in source("vllm", "vllm/model_executor/models/qwen3_vl.py")


def test_vllms_cpu_lora_still_indexes_its_weights_by_token():
    assert "lora_b_weights[lora_indices_tensor]" in source("vllm", "vllm/lora/ops/torch_ops/lora_ops.py")
