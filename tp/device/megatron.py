"""Patches to megatron-core 0.16.1. tests/device/test_patches.py fails for one that is no longer needed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import megatron.core.optimizer
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import clip_grads
from megatron.core.pipeline_parallel import schedules
from megatron.core.utils import get_attr_wrapped_model
from torch.overrides import TorchFunctionMode

# Warnings about Megatron's own calls and defaults, which every rank would repeat in every job's log.
_NOISE = (
    "full scope is deprecated",
    "`torch.distributed.* is deprecated",
    "TypedStorage is deprecated",
    "The .grad attribute of a Tensor that is not a leaf",
    ".*CUDA_DEVICE_MAX_CONNECTIONS",
    "torch.distributed is disabled",  # each rank reads a checkpoint by itself, on purpose
)


def prepare(device: torch.device) -> None:
    """Call this once Megatron's process groups exist."""
    # Checkpoints hold the state of torch's Adam. Apex's or Transformer Engine's would be picked where installed.
    megatron.core.optimizer.USING_PYTORCH_OPTIMIZER = True
    # Apex's kernels, in torch. Megatron has no stand-in for the first, and slow ones for the other two.
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    tensor_parallel.layers._grad_accum_fusion_available = True
    clip_grads.multi_tensor_applier = lambda kernel, _overflow, lists, option: kernel(lists[0], option)
    clip_grads.l2_norm_impl = lambda gradients, _each: (torch.nn.utils.get_total_norm(gradients)[None], None)
    clip_grads.multi_tensor_scale_impl = torch._foreach_mul_
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # Megatron insists, though without dropout it draws nothing
    else:
        _pretend_cuda(device)


def add_weight_gradient(inputs: torch.Tensor, upstream: torch.Tensor, total: torch.Tensor) -> None:
    """From [tokens, inputs] and [tokens, outputs], straight into the float32 sum, with no tensor in between."""
    if inputs.dtype == total.dtype:
        total.addmm_(upstream.T, inputs)
    elif total.is_cpu:
        total.add_(upstream.T @ inputs)
    else:
        torch.addmm(total, upstream.T, inputs, total.dtype, out=total)


def forget_micro_batch(model: Any) -> None:
    """Megatron keeps a stage's last input with its gradient, and a buffer for gathered tokens. vLLM needs the room."""
    get_attr_wrapped_model(model, "set_input_tensor")(None)
    parallel_state.get_global_memory_buffer().buffer.clear()


@contextmanager
def placed(device: torch.device) -> Iterator[None]:
    """For Megatron code that names "cuda" outright. On a CPU it slows every op, so keep the model's out of it."""
    with nullcontext() if device.type == "cuda" else _CudaMeans(device):
        yield


def _pretend_cuda(device: torch.device) -> None:
    cuda: Any = torch.cuda
    cuda.current_device = lambda: device
    cuda.synchronize = lambda device=None: None
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda self, name=None: nullcontext()
    schedules.torch = _TorchForSchedules()
    param_and_grad_buffer.dist_reduce_scatter_func = _unless_alone(dist.reduce_scatter_tensor)
    param_and_grad_buffer.dist_all_gather_func = _unless_alone(dist.all_gather_into_tensor)


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """With one replica a bucket is its own result, and gloo would still copy it twice."""
    return lambda *tensors, group, **options: collective(*tensors, group=group, **options) if group.size() > 1 else None


class _TorchForSchedules:
    """The schedules count tokens in a tensor on "cuda", and call the model, which `placed` would slow down."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = "cpu"
        return torch.zeros(*args, **kwargs)


class _CudaMeans(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return "torch.cuda." + func(*args).rpartition(".")[2]  # the optimizer asserts these names
        return func(*args, **kwargs | ({"device": self._device} if kwargs.get("device") == "cuda" else {}))
