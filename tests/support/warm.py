"""Imported once by the process that the ranks of all tests are forked from, since importing is most of a start."""

import gc
import importlib
import importlib.util
import os

from tp.process import gc_tuning

gc_tuning.spare_imports()

import torch  # noqa: E402

from tp.device import vllm  # noqa: E402

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
modules = ["tp.trainer.trainer"]
if importlib.util.find_spec("vllm"):
    vllm.prepare_environment("cpu")
    modules += ["tp.loop.training", "tp.device.vllm_cpu", "vllm.entrypoints.llm", "vllm.v1.engine.llm_engine"]
    modules += ["vllm.model_executor.models.qwen3", "vllm.v1.worker.cpu_model_runner", "vllm.v1.core.sched.scheduler"]
    modules += ["vllm.model_executor.layers.quantization.online.base", "vllm.entrypoints.launchers.cli_args"]
    modules += ["vllm.distributed.elastic_ep.elastic_execute", "tp.rl.loop"]
if importlib.util.find_spec("megatron.energon"):
    modules += ["megatron.energon"]
for module in modules:
    importlib.import_module(module)
gc.freeze()  # or each rank would walk, and so copy, these objects
