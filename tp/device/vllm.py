"""How vLLM is started on each kind of device. Nothing of vLLM may be imported before `engine_options` has run."""

import json
import logging
import os
import re
import tempfile
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tp.cluster.gpus import visible_gpus
from tp.device import imports
from tp.extend.family import ModelShape
from tp.models.shapes import check_sampling, read_config, trained_config
from tp.plan.memory import cpu_cache_bytes, most_sequences
from tp.plan.workload import GIB

_USUAL_SHARE = 0.92
"""vLLM's own default."""
_NO_FLASHINFER = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
"""FlashInfer compiles its kernels at their first use, with an nvcc that few nodes have. vLLM would not take its sampler
for a seeded request anyway, and its all-reduce adds in no fixed order."""
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
_VISION_MODULES = [
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
]
_config_folders: list[tempfile.TemporaryDirectory[str]] = []
"""They are removed when the process ends."""


def prepare_environment(kind: str) -> None:
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    # On a CPU it warns of every CUDA feature that it misses, and at each step that it cannot sleep.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if kind == "cpu" else "WARNING")
    logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_about_a_trained_layer)
    for name, value in _NO_FLASHINFER.items():
        os.environ.setdefault(name, value)
    if kind == "cpu":
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", TORCH_COMPILE_DISABLE="1")
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or vLLM leaves torch one thread
        for module in ("config", "oracle.mxfp4", "experts.gpt_oss_triton_kernels_moe"):
            logging.getLogger(f"vllm.model_executor.layers.fused_moe.{module}").addFilter(_not_about_triton)
        logging.getLogger("vllm.platforms.cpu").addFilter(_not_about_cpu_kernels)
        logging.getLogger("torch._library.triton").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.reduce_op` is deprecated")


def engine_options(
    kind: str, folder: Path, shape: ModelShape, length: int, *, ranks: int = 1, share: float = _USUAL_SHARE
) -> dict[str, Any]:
    """Arguments of vLLM's engine for the model in that folder, and sequences of ``length`` tokens.

    The engine is to have that many ``ranks``, and that ``share`` of each one's GPU.
    """
    check_sampling(shape)
    prepare_environment(kind)
    config = trained_config(folder, shape._overrides)
    names = config.get("architectures") or []
    names = [shape.language_model] if shape.language_model else names
    _preload(names)
    if shape.experts:
        import_module("tp.device.vllm_router")
    overrides = {"head_dtype": "float32", **shape.sampling_config} | ({"architectures": names} if names else {})
    options: dict[str, Any] = {"max_model_len": length, "tensor_parallel_size": ranks, "hf_overrides": overrides}
    # Mistral's folders also hold the model in their own format, which vLLM would prefer.
    options |= {"config_format": "hf", "tokenizer_mode": "hf", "load_format": "safetensors"}
    if config != read_config(folder):
        options["hf_config_path"] = _folder_with(config)
    if kind == "cuda":
        return options | _gpu_options(shape, ranks, share)
    if shape.is_recurrent:
        options["enable_prefix_caching"] = False  # copying a state between pages takes a Triton kernel
    return options | {
        "enforce_eager": True,
        "worker_cls": "tp.device.vllm_cpu.Worker",
        "compilation_config": {"custom_ops": ["none"]},
        "block_size": 8,
        # Without a size the CPU worker reserves most of the machine's memory.
        "kv_cache_memory_bytes": cpu_cache_bytes(shape, length),
    }


def _folder_with(config: dict[str, Any]) -> str:
    """vLLM reads the very config.json that an export would have. Its own overrides would meet a parsed one."""
    folder = tempfile.TemporaryDirectory(prefix="tp-config-")
    _config_folders.append(folder)
    Path(folder.name, "config.json").write_text(json.dumps(config))
    return folder.name


def _gpu_options(shape: ModelShape, ranks: int, share: float) -> dict[str, Any]:
    options: dict[str, Any] = {
        "gpu_memory_utilization": share,
        # The other ways into FlashInfer, besides those of `_NO_FLASHINFER`.
        "enable_flashinfer_autotune": False,
        "gdn_prefill_backend": "triton",
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
    }
    if any(_EXPANDABLE.search(os.environ.get(name, "")) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        # It shares memory between ranks by a CUDA call that refuses expandable segments, and then exits the process.
        options["disable_custom_all_reduce"] = True
    if shape.is_recurrent and (gib := min((gpu.memory_gib for gpu in visible_gpus()), default=0)):
        options["max_num_seqs"] = most_sequences(shape, ranks, share, gib * GIB)
    return options


def _preload(architectures: list[str]) -> None:
    """Imports the model's class here. vLLM would first import it in a new process to look at it, for ten seconds."""
    # Qwen3.5's file imports these for images. They need torchvision, which has no build for every CPU torch.
    absent = [] if find_spec("torchvision") else _VISION_MODULES
    stand_ins: dict[str, Any] = {name: SimpleNamespace(smart_resize=None) for name in absent}
    # vLLM 0.32.0 loads most of scipy, where there is one, to resample audio.
    with imports.replaced(stand_ins | {"scipy.signal": None}):
        from vllm import ModelRegistry

        for name in set(architectures).intersection(ModelRegistry.models):
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    if "GptOssForCausalLM" in architectures:
        # 0.32.0 asserts that the experts' width divides among all the job's ranks, and not just the engine's.
        vars(import_module("vllm.model_executor.models.gpt_oss"))["dist"] = SimpleNamespace(is_initialized=bool)


def _not_about_triton(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Failed to import Triton kernels")


def _not_about_cpu_kernels(record: logging.LogRecord) -> bool:
    """The wheel has none, and tp brings its own."""
    return not record.getMessage().startswith("Failed to import from vllm._C")


def _about_a_trained_layer(record: logging.LogRecord) -> bool:
    """At each update vLLM warns that it got no weights for the rotary table, and for a tied output layer."""
    return not record.getMessage().partition(":")[0].endswith(("RotaryEmbedding", "LMHead"))
