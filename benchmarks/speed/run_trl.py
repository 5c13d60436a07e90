"""TRL's side: its settings, and the script that trains with them. README.md says how they were chosen."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.speed.report import Run
from benchmarks.speed.reward import of_text
from benchmarks.speed.watch import watch
from benchmarks.speed.work import Task
from tp.node.placement import CPU_ALLOCATOR

_MICRO_BATCH = "per_device_train_batch_size"
FASTEST: dict[str, dict[str, dict[str, Any]]] = {
    "cpu": {
        "grpo": {_MICRO_BATCH: 4},
        "dpo": {_MICRO_BATCH: 2},
        "sft": {_MICRO_BATCH: 4, "padding_free": True},
    },
    "cuda": {
        "grpo": {_MICRO_BATCH: 16, "use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024},
        "dpo": {_MICRO_BATCH: 64},
        "sft": {_MICRO_BATCH: 128},
    },
}


def arguments(task: Task, ranks: int, changes: Mapping[str, Any]) -> dict[str, Any]:
    work, on_gpu = task.work, task.device == "cuda"
    own = {
        "grpo": {
            "num_generations": work.samples,
            "max_completion_length": work.new_tokens,
            "beta": work.kl,
            "shuffle_dataset": False,
            "vllm_importance_sampling_correction": False,  # an extra forward pass, which tp does not make either
        },
        "dpo": {"beta": work.kl, "max_length": work.length, "train_sampling_strategy": "sequential"},
        "sft": {"max_length": work.length, "train_sampling_strategy": "sequential"},
    }
    given = {
        "output_dir": "trl",
        "max_steps": work.steps,
        "learning_rate": work.learning_rate,
        "lr_scheduler_type": "constant",
        "weight_decay": work.weight_decay,
        "optim": "adamw_torch_fused",
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": on_gpu,
        "use_cpu": not on_gpu,
        "dataloader_pin_memory": on_gpu,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **own[work.method],
        **FASTEST[task.device][work.method],
        **({_MICRO_BATCH: 2} if work.long_tail and not on_gpu else {}),  # TRL sorts by length, and trims the padding
        **({"ddp_backend": "nccl" if on_gpu else "gloo", "ddp_find_unused_parameters": False} if ranks > 1 else {}),
        **changes,
    }
    rows = work.batch * work.samples
    micro = min(given[_MICRO_BATCH], max(1, rows // ranks))
    if rows % (micro * ranks):
        raise SystemExit(f"{ranks} ranks with micro-batches of {micro} do not divide TRL's step of {rows} sequences")
    return given | {_MICRO_BATCH: micro, "gradient_accumulation_steps": rows // (micro * ranks)}


def measure(task: Task, folder: Path, ranks: int, changes: Mapping[str, Any]) -> Run:
    order = {"method": task.work.method, "model": task.model, "data": task.data}
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *(launcher if ranks > 1 else ()), "-m", __name__]
    command.append(json.dumps(order | {"arguments": arguments(task, ranks, changes)}))
    threads = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    import_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    env = {"OMP_NUM_THREADS": threads, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, import_path))}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    env = {"VLLM_USE_FLASHINFER_SAMPLER": "0", **env}  # which needs an nvcc
    if task.device == "cpu":
        env = CPU_ALLOCATOR | env  # as tp's launcher does for tp
    else:  # or one process would spread over all the GPUs
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:ranks])
    watched = watch(command, folder, "steps.jsonl", env, task.device == "cuda")
    first, *timed = map(json.loads, (folder / "steps.jsonl").read_text().splitlines())
    new_tokens = fmean(row.get("completions/mean_length", 0) for row in timed)
    trained = new_tokens * task.work.batch * task.work.samples * len(timed)
    return Run(
        **vars(watched),
        tokens=(timed[-1]["num_tokens"] - first["num_tokens"]) / len(timed),
        first_loss=first["loss"],
        new_tokens=new_tokens,
        trained_per_s=trained / (watched.ends[-1] - watched.ends[0]),
        longest=fmean(row.get("completions/max_length", 0) for row in timed),
    )


def _lend_cpu_kernels(model: Path, length: int) -> None:
    """vLLM's wheel has none, so TRL's vLLM mode starts on a CPU only with tp's."""
    from tp.device import vllm as platform
    from tp.models.shapes import read_shape

    options = platform.engine_options("cpu", model, read_shape(model), length)
    import vllm

    usual = vllm.LLM
    vllm.LLM = lambda **given: usual(**given | options | {"dtype": "float32"})


def train(method: str, model: str, data: str, arguments: dict[str, Any]) -> None:
    if arguments.get("use_vllm") and arguments["use_cpu"]:
        _lend_cpu_kernels(Path(model), arguments["vllm_max_model_length"])
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Steps(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if state.is_world_process_zero and "loss" in logs:
                with open("steps.jsonl", "a") as file:
                    print(json.dumps({"step": state.global_step, **logs}), file=file)

    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [of_text(completion[0]["content"]) for completion in completions]

    getattr(trl, f"{method.upper()}Trainer")(
        model=model,
        args=getattr(trl, f"{method.upper()}Config")(**arguments),
        train_dataset=Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines()))),
        callbacks=[Steps()],
        **({"reward_funcs": reward} if method == "grpo" else {}),
    ).train()


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
