"""What each of Energon's workers does: read, cook, shuffle, encode and pack."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from megatron.energon import Cooker, ShuffleBufferDataset, TaskEncoder, stateless
from megatron.energon.watchdog import Watchdog
from megatron.energon.wrappers.base import BaseWrapperDataset

from tp.data.energon.cooker import Cook, blamed_on, load_cooker
from tp.data.energon.loader_config import EnergonLoaderConfig
from tp.data.rows import BadRow
from tp.errors import InputError
from tp.extend.energon import Conversation, Encoded


@dataclass
class Parcel:
    """A sample on its way through a worker, or a pack of them. One that is left out travels too, to be counted."""

    __restore_key__: tuple[Any, ...]
    """Energon's record of how to read it again."""
    origin: str = ""
    conversation: Conversation | None = None
    samples: list[Encoded] = field(default_factory=list)
    """Empty for a sample that is broken or too long."""
    problem: str | None = None


@dataclass
class Pipeline(TaskEncoder):
    """Energon's task encoder, around one of tp's. ``limit`` is the most tokens in a sample, and in a pack."""

    config: EnergonLoaderConfig
    encoder: Any
    limit: int
    packs: bool = False
    shuffles: bool = False

    def __post_init__(self) -> None:
        self.decoder = None  # images stay compressed while they wait in a buffer
        self.cookers = [
            Cooker(stateless(partial(_cook, load_cooker(one, self.config.model_family))), one.has_subflavors)
            for one in self.config.cookers
        ]

    def build_encode_sample(self, dataset: Any, *, worker_config: Any) -> Any:
        dataset = _Once(dataset)
        if self.shuffles and self.config.shuffle_buffer_size > 1:
            dataset = ShuffleBufferDataset(dataset, self.config.shuffle_buffer_size, worker_config=worker_config)
        return super().build_encode_sample(dataset, worker_config=worker_config)

    def build_batch(self, dataset: Any, **options: Any) -> Any:
        return _Watched(super().build_batch(dataset, **options), self.config.watchdog_timeout_seconds)

    @stateless(restore_seeds=True)
    def preencode_sample(self, parcel: Parcel) -> Parcel:
        parcel = self._encode(parcel)
        if self.packs and self.config.packing_buffer_size and any(one.images for one in parcel.samples):
            # A buffer full of pixels would take tens of gigabytes, so they are made again once the pack is chosen.
            return replace(parcel, samples=[replace(one, images=()) for one in parcel.samples])
        return replace(parcel, conversation=None)

    def select_samples_to_pack(self, parcels: list[Parcel]) -> list[list[Parcel]]:
        kept = [parcel for parcel in parcels if parcel.samples]
        packs = self.encoder.pack([len(parcel.samples[0].ids) for parcel in kept], self.limit)
        if sorted(index for pack in packs for index in pack) != list(range(len(kept))):
            raise InputError(f"{self.config.task_encoder.name} must put each sample into exactly one pack")
        return [[parcel] for parcel in parcels if not parcel.samples] + [[kept[i] for i in pack] for pack in packs]

    @stateless(restore_seeds=True)
    def pack_selected_samples(self, parcels: list[Parcel]) -> Parcel:
        samples = [
            sample
            for parcel in parcels
            for sample in ([self.encoder.encode(parcel.conversation)] if parcel.conversation else parcel.samples)
        ]
        return replace(parcels[0], conversation=None, samples=samples)

    def _encode(self, parcel: Parcel) -> Parcel:
        if parcel.conversation is None:
            return parcel
        try:
            with blamed_on(self.config.task_encoder.name):
                sample = self.encoder.encode(parcel.conversation)
                if len(sample.ids) != len(sample.trained) or not any(sample.trained[1:]):
                    raise BadRow("has no token to train, or not one flag in `trained` for each id")
        except BadRow as problem:
            return replace(parcel, problem=str(problem))
        return replace(parcel, samples=[sample] if len(sample.ids) <= self.limit else [])


def _cook(cook: Cook, sample: Mapping[str, Any], **_: Any) -> Parcel:
    source = sample["__sources__"][0]
    parcel = Parcel(sample["__restore_key__"], f"{source.dataset_path}/{source.shard_name}/{sample['__key__']}")
    try:
        return replace(parcel, conversation=cook({k: v for k, v in sample.items() if not k.startswith("__")}))
    except BadRow as problem:
        return replace(parcel, problem=str(problem))


class _Wrapper(BaseWrapperDataset):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, worker_config=dataset.worker_config)
        self.reset_state_own()

    def reset_state_own(self) -> None:
        pass

    def len_worker(self, worker_idx: int | None = None) -> Any:
        return self.dataset.len_worker(worker_idx)

    def config(self) -> Any:
        return self.dataset.config()


class _Once(_Wrapper):
    """Remembers the end of the pass. Energon 7.4.1 would begin another if it is resumed while its buffers drain."""

    _savable_fields = ("_ended",)

    def reset_state_own(self) -> None:
        self._ended = False

    def __iter__(self) -> Iterator[Parcel]:
        if not self._ended and self.worker_has_samples():
            yield from self.dataset
        self._ended = True


def _live_as_long_as_the_rank() -> None:
    # Slurm sends it to every process when it pre-empts a job, and the rank then needs its workers to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def follow(rank: Any) -> None:
        rank.join()
        os._exit(1)  # a usual exit would wait for ever to send the pixels that are still queued

    threading.Thread(target=follow, args=[multiprocessing.parent_process()], daemon=True).start()


class _Watched(_Wrapper):
    """The outermost layer of a worker."""

    def __init__(self, dataset: Any, seconds: float | None) -> None:
        super().__init__(dataset)
        self._seconds = seconds

    def __iter__(self) -> Iterator[Parcel]:
        if self.worker_config.num_workers:
            _live_as_long_as_the_rank()
        if self._seconds is None:
            yield from self.dataset
            return
        with Watchdog(self._seconds, callback=self._report, dump_stacks=False, enabled=False) as watchdog:
            yield from watchdog.watch_iter(self.dataset)

    def _report(self) -> None:
        print(f"Energon has waited {self._seconds:g} s for a sample (watchdog_timeout_seconds), here:", file=sys.stderr)
        faulthandler.dump_traceback(2)
