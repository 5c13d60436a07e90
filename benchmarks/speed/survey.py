"""What takes torch to find out. It runs in a process that has ended before anything is timed."""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.speed.flops import Lengths, Size


def machine(ranks: int) -> dict[str, Any]:
    import torch

    from tp.device.products import prefer_onednn
    from tp.device.rate import product_rate

    def best(device: str, dtype: torch.dtype) -> float:
        return max(product_rate(torch.device(device), dtype) for _ in range(10))

    versions = {"tp": version("tp-slurm"), "trl": version("trl"), "torch": version("torch")}
    if torch.cuda.is_available():
        name, rate = f"{ranks} × {torch.cuda.get_device_name()}", ranks * best("cuda", torch.bfloat16)
        return {"device": "cuda", "precision": "bfloat16", "name": name, "rate": rate, **versions}
    torch.set_num_threads(cores := len(os.sched_getaffinity(0)))
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name, rate = f"{cores} cores of {processor[1] if processor else 'a CPU'}", best("cpu", torch.float32)
    prefer_onednn()
    rate = max(rate, best("cpu", torch.float32))
    return {"device": "cpu", "precision": "float32", "name": name, "rate": rate, **versions}


def model(name: str) -> tuple[str, Size]:
    """Its folder, so that neither side asks the Hub, and its size."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tp.config.schema import Context
    from tp.models.hub import fetch_model, fetch_tokenizer

    folder = fetch_model(name, context := Context(Path.cwd(), Path.cwd()))
    fetch_tokenizer(name, context)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    layers = empty.model.layers
    body = sum(weight.numel() for weight in layers.parameters() if weight.dim() > 1)
    attention = sum(layer.self_attn.q_proj.out_features for layer in layers)
    return str(folder), Size(body, empty.lm_head.weight.numel(), attention)


def lengths(folder: str, data: str) -> tuple[list[Lengths], int]:
    """Of each row, and of what all prompts begin with."""
    from transformers import AutoTokenizer

    from tp.trainer.packing import common_length

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(messages: list[dict[str, str]], prompt: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]

    found, prompts = [], []
    for row in map(json.loads, Path(data).read_text().splitlines()):
        prompt, *replies = row.values()
        prompts.append(asked := ids(prompt, True))
        found.append((len(asked), [len(ids(prompt + reply, False)) - len(asked) for reply in replies]))
    return found, common_length(prompts)
