"""The planner's memory beside the trainer's real tensors, on CPU ranks: python -m benchmarks.memory [MODEL]."""

import sys
from pathlib import Path

from tests.fixtures.ranks import run_on_ranks
from tests.support.memory import compare
from tp.config.schema import Context
from tp.models import hub

LAYOUTS = {
    "one rank": (1, {}),
    "recomputed": (1, {"megatron": {"activation_checkpointing": True}}),
    "LoRA": (1, {"lora_cfg": {"enabled": True}}),
    "DP 2": (2, {}),
    "PP 2": (2, {"pp": 2}),
    "TP 3": (3, {"tp": 3}),
}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    folder = hub.fetch_model(model, Context(Path.cwd(), Path.cwd()))
    print("Predicted / measured MiB\n\n| Layout | Rank | Weights | Gradients | Optimizer | Activations and logits |")
    print("|---" * 6 + "|")
    for name, (count, settings) in LAYOUTS.items():
        rows = 1 if "tp" in settings else count
        results = run_on_ranks(count, compare, folder, 512, rows, budget=512, logprob_chunk_size=256, **settings)
        for rank, parts in enumerate(results[: settings.get("pp", 1)]):
            sizes = [parts[part] for part in ("weights", "gradients", "optimizer", "passing")]
            cells = [f"{predicted / 2**20:.1f} / {measured / 2**20:.1f}" for predicted, measured in sizes]
            print("|", " | ".join([name, str(rank), *cells]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
