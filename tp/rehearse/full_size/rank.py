"""Takes a step as each rank of a spec: ``python -m tp.rehearse.full_size.rank FOLDER``.

Importing the engines is most of a start. So it imports them once, and forks a process for each rank.
"""

import gc
import os
import pickle
import sys
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp.device import meta
from tp.extend.family import ModelShape
from tp.models.shards import weight_map
from tp.rehearse.full_size.findings import Observed
from tp.rehearse.full_size.spec import VerifySpec
from tp.rehearse.report import CORES
from tp.trainer.batch import Loss, Sample
from tp.trainer.trainer import OtherModel, Setup, Trainer

_LOSSES = {"vocabulary": Loss(lambda batch: (-batch.logprobs, {})), "scalar": Loss(lambda batch: (batch.values, {}))}


class _NoWeights:
    """A model's tensors, as `Stored` gives them, with no data."""

    def __init__(self, shape: ModelShape) -> None:
        self._shapes = {source.name: source.shape for weight in weight_map(shape) for source in weight.sources}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        shape = self._shapes[name]
        one_number = torch.empty((), dtype=torch.bfloat16, device="meta")  # the real one is on the host
        return one_number.expand(shape)[index if len(shape) == 2 else index[:1]]


def observe(spec: VerifySpec, rank: int) -> Observed:
    """Call it once in a process."""
    layout = spec.layout
    device = meta.start(rank, layout.pp * layout.stage_size)
    # The other ranks bring no samples, so this one has those of all replicas to share out.
    groups = [_micro_batch(spec, first_id) for first_id in range(spec.micro_batches)] * layout.dp
    weights = _NoWeights(spec.shape)
    others = {
        role: OtherModel(
            shape=model.shape, weights=_NoWeights(model.shape), learning_rate=1e-6 if model.trained else None
        )
        for role, model in spec.others.items()
    }
    gc.disable()  # a real run cannot count on a collection at the right moment
    with meta.Recorder() as recorder:
        setup = Setup(policy=spec.policy, shape=spec.shape, weights=weights, device=device, reference=spec.reference)
        trainer = Trainer(replace(setup, others=others))
        before = recorder.held
        meta.announce(spec.between_stages(spec.shape))
        trainer.step(groups, _LOSSES[spec.shape.head])
        for role, model in spec.others.items():
            meta.announce(spec.between_stages(model.shape))
            work = trainer.step if model.trained else trainer.evaluate
            work(groups, _LOSSES[model.shape.head], model=role)
        peak = recorder.peak
        left = recorder.held - before
        if spec.pushes:
            for _ in trainer.weights(base=bool(trainer.adapter and trainer.adapter.has_experts)):
                pass
    return Observed(rank=rank, peak=peak, left=left, collectives=recorder.collectives)


def _micro_batch(spec: VerifySpec, first_id: int) -> list[Sample]:
    """Sequences of the full length that fill it. They share nothing, and every token is trained."""
    length = spec.policy.max_total_sequence_length
    lengths = [min(length, spec.tokens - start) for start in range(0, spec.tokens, length)]
    # The last token of a sequence is only predicted, and never read.
    return [Sample([first_id + i] * (n + 1), [False] + [True] * n) for i, n in enumerate(lengths)]


def _report(spec: VerifySpec, rank: int, folder: Path) -> None:
    (folder / f"rank-{rank}").write_bytes(pickle.dumps(observe(spec, rank)))


def main(folder: Path) -> None:
    spec: VerifySpec = pickle.loads((folder / "spec").read_bytes())
    waiting = [get_context("fork").Process(target=_report, args=(spec, rank, folder)) for rank in spec.ranks]
    running: dict[Any, Any] = {}
    while waiting or running:
        while waiting and len(running) < CORES:
            child = waiting.pop()
            child.start()
            running[child.sentinel] = child
        ended = running.pop(wait(running)[0])
        ended.join()
        if ended.exitcode:
            os._exit(1)  # the command ends the others


if __name__ == "__main__":
    main(Path(sys.argv[1]))
