"""What digests add to a save: `python -m benchmarks.digests [FOLDER]`, on that folder's storage."""

import os
import shutil
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import torch

from benchmarks.trainer import RandomWeights
from tp.device import world
from tp.device.clock import Clock
from tp.models.families import qwen3
from tp.runs.checkpoints import Checkpoints
from tp.runs.digests import Digester
from tp.trainer.config import PolicyConfig
from tp.trainer.trainer import Setup, Trainer

PAIRS = 9
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
SIZES |= {"num_hidden_layers": 8, "vocab_size": 32768, "max_position_embeddings": 4096}


def save(trainer: Trainer, checkpoints: Checkpoints) -> float:
    shutil.rmtree(checkpoints.folder, ignore_errors=True)
    (tensors := checkpoints.draft(1) / "tensors").mkdir(parents=True)
    began = perf_counter()
    written = trainer.stage(tensors)()
    checkpoints.publish(1, {}, {}, {f"tensors/{name}": digest for name, digest in written.items()})
    return perf_counter() - began


def main(folder: Path) -> None:
    os.environ.setdefault("LOCAL_RANK", "0")
    device = world.start("cpu", world.Own(torch.distributed.HashStore(), 0, 1))
    shape = qwen3.FAMILY.shape({"model_type": "qwen3", "tie_word_embeddings": True, **SIZES})
    policy = PolicyConfig.model_validate({"model_name": "random", "sequence_packing": {"train_mb_tokens": 1024}})
    trainer = Trainer(Setup(policy=policy, shape=shape, weights=RandomWeights(shape), device=device, clock=Clock()))
    checkpoints = Checkpoints(folder)
    without, with_digests, reading = [], [], []
    save(trainer, checkpoints)
    for _ in range(PAIRS):
        with patch.object(Digester, "update", lambda *_: None):
            without.append(save(trainer, checkpoints))
        with_digests.append(save(trainer, checkpoints))
        began = perf_counter()
        checkpoints.find("1").require_sound()
        reading.append(perf_counter() - began)
    size = sum(digest.bytes for digest in checkpoints.find("1").files.values())
    ratios = sorted(slow / quick for slow, quick in zip(with_digests, without, strict=True))
    print(f"{size / 1e9:.2f} GB: {median(without):.2f} s without digests, and {median(with_digests):.2f} s with them")
    print(f"ratio of a pair: {median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")
    print(f"reading it back: {median(reading):.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as scratch:
        main(Path(scratch))
