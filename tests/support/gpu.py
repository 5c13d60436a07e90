"""For the GPU tests. With TP_TEST_DEVICE=cpu they run on the CPU, which shows that the tests themselves still work."""

import os
from importlib import metadata

import pytest
import torch

DEVICE = os.environ.get("TP_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
MARKS = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(ON_GPU and not torch.cuda.device_count(), reason="needs a GPU"),
]
NEEDS_VLLM = pytest.mark.skipif(not any(metadata.distributions(name="vllm")), reason="needs vLLM")
ONLY_ON_GPU = pytest.mark.skipif(not ON_GPU, reason="reads a GPU's memory")


def require_kernels(family):
    if not family.startswith("qwen3_5") or not ON_GPU:
        return
    if not any(metadata.distributions(name="fla-core")):
        pytest.skip("needs fla-core")
    if [int(part) for part in metadata.version("triton").split(".")[:3]] < [3, 7, 1]:
        pytest.skip("on Hopper, fla refuses its backward pass with a Triton before 3.7.1")


def sharing_the_card(function, *args, graphs=False, **kwargs):
    """Calls it on a rank whose card other ranks and other tests use too. CUDA ``graphs`` take long to start."""
    from tp.device import vllm

    # NCCL refuses two ranks on one card of one host. So each says that it is a host, and they talk through sockets.
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", TORCHINDUCTOR_COMPILE_THREADS="1")
    # vLLM sizes its cache by what is free, and fails where that changes while it starts or goes to sleep.
    small = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 29, "max_num_seqs": 16}
    small |= {"enforce_eager": not graphs, "disable_custom_all_reduce": True}
    usual = vllm._gpu_options
    vllm._gpu_options = lambda *arguments: usual(*arguments) | small
    if ON_GPU:
        torch.accelerator.get_memory_info = lambda *_: (40 << 30, 80 << 30)
    return function(*args, **kwargs)
