"""The trainer alone, on random weights: tokens a second, and model FLOPs utilisation. It needs no download and no vLLM.

python benchmarks/trainer.py                      # one GPU, 1.7B parameters, 4,096-token sequences
torchrun --nproc-per-node 8 benchmarks/trainer.py
python benchmarks/trainer.py --layers 2 --length 512 --sequences 2 --vocab 4096   # small enough for a CPU
"""

import argparse
import json
import os
import random
from math import prod
from statistics import median
from time import perf_counter

import torch

from tp.device import world
from tp.device.clock import Clock
from tp.device.rate import peak_rate, product_rate
from tp.extend.family import ModelShape
from tp.models.families import qwen3
from tp.models.shards import weight_map
from tp.plan.flops import Flops
from tp.trainer.batch import Loss, Sample
from tp.trainer.config import PolicyConfig
from tp.trainer.trainer import Setup, Trainer


class RandomWeights:
    def __init__(self, shape: ModelShape) -> None:
        self._shapes = {source.name: source.shape for weight in weight_map(shape) for source in weight.sources}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, index: tuple[slice, ...] = ()) -> torch.Tensor:
        size = torch.empty(self._shapes[name], device="meta")[index[: len(self._shapes[name])]].shape
        return torch.ones(size) if len(size) == 1 else torch.randn(size) * 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    defaults = {"layers": 28, "vocab": 151936, "length": 4096, "sequences": 16, "budget": 16384, "tp": 1, "steps": 6}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()
    os.environ.setdefault("LOCAL_RANK", "0")
    alone = None if "RANK" in os.environ else world.Own(torch.distributed.HashStore(), 0, 1)
    device = world.start("cuda" if torch.cuda.is_available() else "cpu", alone)
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": options.layers, "vocab_size": options.vocab, "max_position_embeddings": 1 << 20}
    shape = qwen3.FAMILY.shape({"model_type": "qwen3", "tie_word_embeddings": True, **sizes})
    settings = {"sequence_packing": {"train_mb_tokens": options.budget}, "model_name": "random"}
    policy = PolicyConfig.model_validate(settings | {"megatron_cfg": {"tensor_model_parallel_size": options.tp}})
    weights, clock = RandomWeights(shape), Clock()
    trainer = Trainer(Setup(policy=policy, shape=shape, weights=weights, device=device, clock=clock))

    draw, seconds = random.Random(world.rank()), []
    for _ in range(options.steps):
        rows = (draw.choices(range(shape.vocab), k=options.length + 1) for _ in range(options.sequences))
        groups = [[Sample(ids, [True] * len(ids))] for ids in rows]
        start = perf_counter()
        trainer.step(groups, Loss(lambda batch: (-batch.logprobs, {})))
        seconds.append(perf_counter() - start)
    parameters = sum(map(prod, weights.shapes().values()))
    tokens = options.sequences * options.length / median(seconds[2:] or seconds)  # the first two steps compile
    flops = Flops.of(shape, None).total(tokens, tokens, lambda _: tokens * options.length / 2)
    figures = {"parameters": parameters, "tokens_per_s_per_device": tokens, "tflops_per_device": flops / 1e12}
    figures["peak_memory_gib"] = clock.peak_memory_gib()
    dtype = world.precision("auto", device)
    figures |= {"mfu": flops / peak_rate(device, dtype), "share_of_product_rate": flops / product_rate(device, dtype)}
    if world.rank() == 0:
        print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
