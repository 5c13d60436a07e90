"""What digests add to a save: `python -m benchmarks.digests [FOLDER]`, on that folder's storage.

It times the digests inside each save. Two saves differ by more than that, so comparing saves would measure the disk.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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

SAVES = 7
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
SIZES |= {"num_hidden_layers": 8, "vocab_size": 32768, "max_position_embeddings": 4096}


def save(trainer: Trainer, checkpoints: Checkpoints) -> float:
    shutil.rmtree(checkpoints.folder, ignore_errors=True)
    (tensors := checkpoints.draft(1) / "tensors").mkdir(parents=True)
    began = perf_counter()
    written = trainer.stage(tensors)()
    checkpoints.publish(1, {}, {}, {f"tensors/{name}": digest for name, digest in written.items()})
    return perf_counter() - began


@contextmanager
def digests_timed() -> Iterator[list[float]]:
    spent = []
    update = Digester.update

    def timed(digester: Digester, data: memoryview | bytes) -> None:
        began = perf_counter()
        update(digester, data)
        spent.append(perf_counter() - began)

    with patch.object(Digester, "update", timed):
        yield spent


def main(folder: Path) -> None:
    os.environ.setdefault("LOCAL_RANK", "0")
    device = world.start("cpu", world.Own(torch.distributed.HashStore(), 0, 1))
    shape = qwen3.FAMILY.shape({"model_type": "qwen3", "tie_word_embeddings": True, **SIZES})
    policy = PolicyConfig.model_validate({"model_name": "random", "sequence_packing": {"train_mb_tokens": 1024}})
    trainer = Trainer(Setup(policy=policy, shape=shape, weights=RandomWeights(shape), device=device, clock=Clock()))
    checkpoints = Checkpoints(folder)
    save(trainer, checkpoints)
    saves, added, reading = [], [], []
    for _ in range(SAVES):
        with digests_timed() as spent:
            saves.append(save(trainer, checkpoints))
        added.append(sum(spent) / (saves[-1] - sum(spent)))
        began = perf_counter()
        checkpoints.find("1").require_sound()
        reading.append(perf_counter() - began)
    size = sum(digest.bytes for digest in checkpoints.find("1").files.values())
    print(f"a save of {size / 1e9:.2f} GB takes {median(saves):.2f} s ({min(saves):.2f} to {max(saves):.2f})")
    print(f"digests add {median(added):.1%} ({min(added):.1%} to {max(added):.1%})")
    print(f"reading it back takes {median(reading):.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as scratch:
        main(Path(scratch))
