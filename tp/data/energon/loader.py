"""One replica's pass over a data set, by Energon's savable loader."""

import gc
import json
import multiprocessing
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from megatron.energon import CrudeSample, WorkerConfig, get_savable_loader, load_dataset, reraise_exception
from megatron.energon.metadataset.loader_interface import DatasetBlendMode

from tp.data.energon.folder import META
from tp.data.energon.pipeline import Parcel, Pipeline
from tp.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Shards:
    """One split, as one replica reads it."""

    path: Path
    split: str
    pipeline: Pipeline
    replica: int
    replicas: int
    training: bool
    seed: int | None = None
    """Shuffles each pass; None keeps the order."""

    def open(self, lap: int = 0) -> tuple[Any, WorkerConfig]:
        """Energon's list of the data sets in it, for the pass of that number."""
        config = self.pipeline.config
        workers = WorkerConfig(
            rank=self.replica,
            world_size=self.replicas,
            num_workers=config.num_workers,
            seed_offset=int(_digest([self.seed, config.seed_offset, lap]), 16),
            global_error_handler=reraise_exception,  # by default it would skip the sample
        )
        try:
            found = load_dataset(self.path).get_datasets(
                training=self.seed is not None,
                split_part=self.split,
                worker_config=workers,
                max_samples_per_sequence=config.max_samples_per_sequence,
                decoder=None,
            )
        except Exception as error:  # Energon asserts much of what it reads
            raise self.unreadable(error) from None
        for one in found.datasets:
            if one.dataset.__sample_type__ is not CrudeSample:
                raise InputError(f"{self.path} has samples that are not crude; prepare it as a CrudeWebdataset")
            config.cooker_for(one.dataset.subflavors, self.path)
        return found, workers

    def survey(self) -> "Survey":
        found = self.open()[0]
        rows = sum(int(_size(one.dataset) * (one.repetitions or 1)) for one in found.datasets)
        made_of = [[_identity(one.dataset), one.weight, one.repetitions] for one in found.datasets]
        return Survey(rows, found.blend_mode == DatasetBlendMode.DATASET_WEIGHT, _digest(made_of))

    def unreadable(self, error: Exception) -> InputError:
        cause = (str(error).strip() or repr(error)).splitlines()[-1]  # a worker's error comes with its traceback
        return InputError(f"Energon cannot read the split {self.split} of {self.path}: {cause}")


@dataclass(frozen=True)
class Survey:
    rows: int
    endless: bool
    fingerprint: str
    """Equal for the same shards, wherever they lie."""


class Pass:
    """``state`` is what `Pass.state` gave in an earlier process."""

    def __init__(self, shards: Shards, lap: int, state: Any = None) -> None:
        self._shards, config = shards, shards.pipeline.config
        found, workers = shards.open(lap)
        common = {"datasets": found.datasets, "worker_config": workers, "batch_size": None}
        pipeline = replace(shards.pipeline, packs=shards.training, shuffles=shards.seed is not None)
        if shards.training:
            dataset = pipeline.build_train_datasets(
                **common,
                packing_buffer_size=config.packing_buffer_size,
                blend_mode=found.blend_mode,
                repeat=found.blend_mode == DatasetBlendMode.DATASET_WEIGHT,
            )
        else:
            dataset = pipeline.build_val_datasets(**common)
        self._loader = get_savable_loader(
            dataset,
            checkpoint_every_sec=config.checkpoint_every_sec,
            # Two more than by default, for the notes that a worker makes at its first sample and at its end.
            n_checkpoints=config.prefetch_factor * max(1, config.num_workers) + 3,
            prefetch_factor=config.prefetch_factor,
            gc_collect_every_n_steps=0,
            watchdog_timeout_seconds=None,  # the pipeline has one that does not print local variables
        )
        self._loader.pin_memory = False
        self._loader.restore_state_rank(state)
        if state and config.num_workers:
            # Energon 7.4.1 forgets the offsets here, so a second resume would repeat samples.
            counters = [worker.state.sample_index + worker.offset - 1 for worker in state.worker_states]
            self._loader._worker_sample_counters = counters
        self._state, self._started = state, False
        self._parcels = iter(self._loader)
        self._workers: set[Any] = set()

    def next(self) -> Parcel | None:
        try:
            return next(self._parcels, None) if self._started else self._first()
        except Exception as error:
            raise self._shards.unreadable(error) from None

    def _first(self) -> Any:
        """Asking for the first parcel forks the workers."""
        others = set(multiprocessing.active_children())
        gc.freeze()  # or each worker would walk, and so copy, all of this process's objects
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of more workers than cores
                return next(self._parcels, None)
        finally:
            gc.unfreeze()
            self._started = True
            self._workers = set(multiprocessing.active_children()) - others

    def state(self) -> Any:
        while self._started:
            state = self._loader.save_state_rank()
            # A worker that is asked in the instant of its start answers with no state, and a wrong offset.
            if not self._workers or all(worker.state for worker in state.worker_states):
                return state
        return self._state

    def close(self) -> None:
        self._parcels.close()
        if self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()
        for worker in self._workers:  # one that is stuck in a sample, since they ignore SIGTERM
            worker.kill()


def _size(dataset: Any) -> int:
    start, stop = dataset.subset.compute_subset(len(dataset)) if dataset.subset else (0, len(dataset))
    return int(stop - start)


def _identity(dataset: Any) -> Mapping[str, Any]:
    stamp = Path(str(dataset.path), META, "index.uuid")  # Energon renews it when it prepares a folder
    return {
        "shards": [(shard.name, shard.count) for shard in dataset.shards],
        "excluded": sorted(dataset.sample_excludes),
        "subflavors": dataset.subflavors,
        "subset": dataset.subset and dataset.subset.config(),
        "stamp": stamp.exists() and stamp.read_text(),
    }


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
