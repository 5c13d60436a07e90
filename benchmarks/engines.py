"""Two engines, with the scheduler against fixed shares: ``python -m benchmarks.engines``.

With fixed shares each engine samples the prompts of its own rank. The first rank's are the costly ones: in one case
they draw long responses, and in the other they hold worked examples. The target is 1.3 times as fast.

An engine has room for only some of its share at a time, as a GPU's KV cache has with long responses. With
``--room 256`` all requests begin at once.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.speed.report import ratio, spread
from benchmarks.speed.work import BRIEF, GSM8K, MODELS
from tp.node.placement import CPU_ALLOCATOR, IDLE_THREADS

TARGET = 1.3
_SHOTS = 4


def cases(rows: list[dict[str, str]], rank: int) -> dict[str, tuple[list[str], int, int]]:
    """This rank's prompts, the samples for each, and the most new tokens."""
    questions = [row["question"] for row in rows[rank:16:2]]
    examples = [f"{row['question']}\n{row['answer']}\n\n" for row in rows[16:64]]
    taught = ["".join(examples[i * _SHOTS : (i + 1) * _SHOTS]) + question for i, question in enumerate(questions[:4])]
    return {
        "long responses": ([question + BRIEF * rank for question in questions], 8, 128),
        "long prompts": (questions[:4] if rank else taught, 4, 32),
    }


def start(model: str, room: int) -> tuple[Any, Any]:
    """A sampler with no trainer, and its engine's batch."""
    from tp.config.schema import Context
    from tp.data.config import TokenizerConfig
    from tp.data.tokens import ChatTokenizer
    from tp.device import world
    from tp.device.clock import Clock
    from tp.device.colocation import Colocation
    from tp.inference.batch import ContinuousBatch
    from tp.inference.config import GenerationConfig, VllmConfig
    from tp.inference.engine import Engine, EngineSetup
    from tp.inference.limits import Limits
    from tp.inference.sampler import LocalSampler
    from tp.results.weights import FrozenPolicy, Weights

    device = world.start("cpu")
    weights = Weights(model, TokenizerConfig(), Context(Path.cwd(), Path.cwd()))
    tokenizer = ChatTokenizer(weights.tokenizer, model, weights.context)
    generation = GenerationConfig(vllm_cfg=VllmConfig(tensor_parallel_size=1), vllm_kwargs={"max_num_seqs": room})
    setup = EngineSetup(
        model=weights.folder,
        tokenizer=tokenizer.folder,
        shape=weights.shape,
        generation=generation,
        length=2048,
        device=device,
        dtype=world.precision("auto", device),
    )
    batch = ContinuousBatch(Engine(setup, Colocation()), tokenizer, generation, world.rank())
    policy = FrozenPolicy(weights.base(), weights.shape, updates=0)
    return LocalSampler(policy, Limits(tokenizer, generation, setup.length), Clock(), batch), batch


def on_a_rank(options: argparse.Namespace) -> int:
    from tp.data.example import Example
    from tp.device import world
    from tp.inference.batch import BatchUpdate, Submission
    from tp.inference.players import OneResponse
    from tp.inference.request import Request
    from tp.inference.sampler import GroupRequest, own_number

    sampler, batch = start(options.model, options.room)

    def fixed(groups: list[GroupRequest]) -> int:
        batch.ready(sampler.policy, 0)
        requests = [request for group in groups for request in group.entries]
        batch.change(BatchUpdate(adds={-1 - i: Submission(one, one.max_tokens) for i, one in enumerate(requests)}))
        tokens = 0
        while len(batch):
            tokens += sum(len(response.ids) for response in batch.step().values())
        return tokens

    def scheduled(groups: list[GroupRequest]) -> int:
        return sum(len(one.ids) for responses in sampler.submit(OneResponse(), groups).result() for one in responses)

    sampler.generate([Request([1, 2, 3], seed=0, max_tokens=2)])  # which loads the weights
    rows = [json.loads(line) for line in options.gsm8k.read_text(encoding="utf-8").splitlines()]
    gains = []
    for name, (prompts, samples, most) in cases(rows, world.rank()).items():
        groups = []
        for i, prompt in enumerate(prompts):
            ids = sampler.limits.prompt(Example([{"role": "user", "content": prompt}]))
            requests = [Request(ids, own_number(i) * samples + sample, most) for sample in range(samples)]
            groups.append(GroupRequest(own_number(i), requests, len(ids)))
        seconds: dict[Any, list[float]] = {fixed: [], scheduled: []}
        for repeat in range(options.repeats):
            # The sides take turns to go first, so that a drift in the machine's speed favours neither.
            for side in (scheduled, fixed) if repeat % 2 else (fixed, scheduled):
                world.barrier()
                began = time.perf_counter()
                tokens = world.gather(side(groups))
                seconds[side].append(time.perf_counter() - began)
                if world.rank() == 0:
                    print(
                        f"{name}, {side.__name__}: {seconds[side][-1]:.1f} s, new tokens by rank {tokens}", flush=True
                    )
        gain = ratio(spread(seconds[fixed]), spread(seconds[scheduled]))
        gains.append(gain["median"])
        if world.rank() == 0:
            print("{}: {median:.2f} times as fast ({min:.2f} to {max:.2f})".format(name, **gain), flush=True)
    return int(world.rank() == 0 and min(gains) < TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--room", type=int, default=16, help="requests that an engine runs at a time; default 16")
    parser.add_argument("--model", default=MODELS["cpu"])
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, metavar="FILE")
    options = parser.parse_args()
    if not options.gsm8k.is_file():
        parser.error(f"there is no file {options.gsm8k}; give --gsm8k FILE (docs/development.md describes the data)")
    if "RANK" in os.environ:
        return on_a_rank(options)
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "-m", "benchmarks.engines", *sys.argv[1:]]
    return subprocess.run(command, env=CPU_ALLOCATOR | IDLE_THREADS | threads | os.environ, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
