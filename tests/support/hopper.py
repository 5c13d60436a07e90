"""Builds vLLM's config as on two H100s, and takes each of its ways into a FlashInfer that cannot compile.

``python -m tests.support.hopper MODEL [--defaults]``. The platform is chosen once in a process, hence a script.
"""

import json
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch

from tp.cluster.gpus import Gpu
from tp.device import vllm as platform
from tp.models.shapes import read_shape


class NoCompiler(BaseException):
    """Not an `Exception`, so that vLLM cannot take it for a reason to fall back."""


class FlashInfer(ModuleType):
    """Every name in it is a kernel that would have to be compiled."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "sampling":
            return self
        if name == "check_cuda_arch":
            return lambda: None
        return type(name, (), {"__new__": lambda *_, **__: _compile(name)})  # a class, since some stand in annotations


def _compile(name):
    raise NoCompiler(name)


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "flashinfer" else None

    def create_module(self, spec):
        return FlashInfer(spec.name)

    def exec_module(self, module):
        pass


def pretend_h100():
    sys.meta_path.insert(0, Finder())
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # as with an nvcc on the node, so that vLLM thinks it usable
    # These need NVIDIA's driver to be imported.
    for name in ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn"):
        sys.modules[name] = MagicMock()
    sys.modules["vllm.model_executor.layers.mamba.ops.ssd_chunk_scan"] = MagicMock()  # and this needs Triton's
    import vllm._custom_ops  # before the stand-in, since it registers whatever ops it finds
    import vllm.platforms

    torch.ops._C = MagicMock()
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda *_, **__: "NVIDIA H100 80GB HBM3")
        get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
        device_count = classmethod(lambda *_: 2)
        num_compute_units = classmethod(lambda *_, **__: 132)

    vllm.platforms._current_platform = H100()
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "current_platform" in vars(module):
            module.current_platform = vllm.platforms._current_platform
    torch.accelerator.current_device_index = lambda: 0
    platform.visible_gpus = lambda: [Gpu("H100", 80, None)] * 2


def sampler(config):
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sample, flashinfer_sampler_supported

    if flashinfer_sampler_supported():
        flashinfer_sample(torch.zeros(1, 8), None, torch.ones(1))


def all_reduce(config):
    from vllm.distributed.device_communicators import cuda_communicator, flashinfer_all_reduce

    def among_two(self, *_, **__):
        vars(self).update(
            world_size=2, cpu_group=None, device_group=None, device=None, use_all2all=False, unique_name="tp:0"
        )

    package = "vllm.distributed.device_communicators"
    with (
        patch.object(cuda_communicator.DeviceCommunicatorBase, "__init__", among_two),
        patch.object(flashinfer_all_reduce, "FlashInferAllReduce", lambda **_: _compile("all-reduce")),
        patch(f"{package}.pynccl.PyNcclCommunicator"),
        patch(f"{package}.symm_mem.SymmMemCommunicator"),
        patch(f"{package}.custom_all_reduce.CustomAllreduce"),
    ):
        cuda_communicator.CudaCommunicator(None, unique_name="tp:0")


def fused_all_reduce(config):
    if config.compilation_config.pass_config.fuse_allreduce_rms:
        _compile("the pass that fuses all-reduce and norm")


def linear_attention(config):
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import _resolve_gdn_prefill_backend

    if _resolve_gdn_prefill_backend(config)[1] == "flashinfer":
        _compile("chunk_gated_delta_rule")


def autotuning(config):
    if config.kernel_config.enable_flashinfer_autotune:
        _compile("autotune")


def main(folder, defaults):
    pretend_h100()
    options = platform.engine_options("cuda", folder, read_shape(folder), 128, ranks=2, share=0.01)
    if defaults:
        options = {"tensor_parallel_size": 2, "hf_overrides": {"architectures": ["Qwen3_5ForCausalLM"]}}
        for name in [name for name in os.environ if "USE_FLASHINFER" in name]:
            del os.environ[name]
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = EngineArgs(str(folder), dtype="bfloat16", skip_tokenizer_init=True, **options)
    config = arguments.create_engine_config(UsageContext.LLM_CLASS)
    reached = []
    for way in (sampler, all_reduce, fused_all_reduce, linear_attention, autotuning):
        try:
            with set_current_vllm_config(config):
                way(config)
        except NoCompiler:
            reached.append(way.__name__.replace("all_reduce", "all-reduce").replace("_", " "))
    facts = {
        "reached": reached,
        "custom_all_reduce": not config.parallel_config.disable_custom_all_reduce,
        "head": str(config.model_config.head_dtype),
        "max_num_seqs": config.scheduler_config.max_num_seqs,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--defaults" in sys.argv)
