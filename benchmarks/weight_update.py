"""The host's time for one weight update of a model with experts: each expert by itself, against stacked.

python -m benchmarks.weight_update [--layers 8] [--experts 128] [--rounds 7]

The model is narrow, so copying takes next to nothing and what is left is Python, which a wide model on a GPU also pays.
The two ways take turns on one trainer and one engine. It needs no download.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import torch

from benchmarks.trainer import RandomWeights
from tp.device import world
from tp.device.colocation import Colocation
from tp.inference.config import GenerationConfig
from tp.inference.engine import Engine, EngineSetup
from tp.models.shapes import read_shape
from tp.node.placement import reserve_port
from tp.trainer.config import PolicyConfig
from tp.trainer.trainer import Setup, Trainer


@dataclass
class Source:
    trainer: Trainer
    stacked: bool
    updates: int

    def weights(self, base: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        return self.trainer.weights(base=self.stacked)


def start(folder: Path, layers: int, experts: int) -> tuple[Engine, Trainer]:
    from transformers import Qwen3MoeConfig

    sizes = {"vocab_size": 256, "hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": layers, "num_experts": experts}
    config = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts_per_tok": 2, **sizes}
    Qwen3MoeConfig.from_dict(config).to_json_file(folder / "config.json")
    device = world.start("cuda" if torch.cuda.is_available() else "cpu")
    shape = read_shape(folder)
    dtype = world.precision("auto", device)
    setup = EngineSetup(
        model=folder, tokenizer=None, shape=shape, generation=GenerationConfig(), length=64, device=device, dtype=dtype
    )
    engine = Engine(setup, Colocation())
    policy = PolicyConfig(model_name="random")
    return engine, Trainer(Setup(policy=policy, shape=shape, weights=RandomWeights(shape), device=device))


def seconds(engine: Engine, source: Source) -> dict[str, float]:
    wall = perf_counter()
    cpu = process_time()
    engine.ready(source)
    return {"wall": perf_counter() - wall, "cpu": process_time() - cpu}


def spread(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"layers": 8, "experts": 128, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()
    torch.set_num_threads(1)  # idle threads would count as processor time
    with reserve_port("127.0.0.1") as holder, tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_PORT=str(holder.getsockname()[1]))
        os.environ.update(MASTER_ADDR="127.0.0.1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        engine, trainer = start(Path(folder), options.layers, options.experts)
        rounds = []
        for number in range(options.rounds + 1):
            single = seconds(engine, Source(trainer, stacked=False, updates=2 * number))
            stacked = seconds(engine, Source(trainer, stacked=True, updates=2 * number + 1))
            rounds.append((single, stacked))
        engine.close()
    del rounds[0]  # it works out where each piece lies
    figures: dict[str, object] = {
        "tensors_per_expert": sum(1 for _ in trainer.weights()),
        "tensors_stacked": sum(1 for _ in trainer.weights(base=True)),
    }
    for clock in ("wall", "cpu"):
        figures[f"{clock}_s_per_expert"] = spread([single[clock] for single, _ in rounds])
        figures[f"{clock}_s_stacked"] = spread([stacked[clock] for _, stacked in rounds])
        figures[f"{clock}_ratio"] = spread([single[clock] / stacked[clock] for single, stacked in rounds])
    print("Medians, with the least and the most:")
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
