"""Writes and reads Megatron's distributed checkpoint, with a sign of life for each stretch of bytes.

A large checkpoint on slow storage takes longer than the launcher lets a rank be silent, and than NCCL lets one wait.
"""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed import checkpoint
from torch.distributed.checkpoint.filesystem import FileSystem

from tp.device import world
from tp.runs.digests import Digest, Digester

_Beat = Callable[[], None]
Write = Callable[[], dict[str, Digest]]
"""It returns the digests of all ranks' files, by name."""
_STRETCH = 64 << 20
_MOST_UNSYNCED = 1 << 30
"""Or the page cache would take the whole file at once, and the last fsync would be the long silence."""


def stage(sharded: Mapping[str, Any], folder: Path, device: torch.device, beat: _Beat) -> Write:
    """Returns what writes the tensors, which may run in another thread. Every rank gets the cause of a failed write."""
    strategy = _SavedInPlace(device, beat)
    # Megatron's check has each rank unpickle all ranks' metadata. torch's first rank checks the same as it plans.
    dist_checkpointing.save(dict(sharded), str(folder), strategy, validate_access_integrity=False)
    return strategy.write


def load(sharded: Mapping[str, Any], folder: Path, beat: _Beat) -> None:
    """Into the tensors that are given. Each rank reads by itself, and then waits for the others."""
    by_key, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(dict(sharded))
    reader = checkpoint.FileSystemReader(folder)
    reader.fs = _BeatingFiles(beat)
    planner = strategies.MCoreLoadPlanner(shapes_validation_sharded_tensors=list(sharded.values()))
    tensors = strategies.mcore_to_pyt_state_dict(by_key, True)
    checkpoint.load(tensors, storage_reader=reader, planner=planner, no_dist=True)
    world.await_others(beat)


class _SavedInPlace(strategies.TorchDistSaveShardedStrategy):
    """Megatron's format, written by the rank itself.

    The stock strategy starts a manager and forks writers, which costs seconds, always copies all state to the host,
    and loses the cause of a failed write.
    """

    def __init__(self, device: torch.device, beat: _Beat) -> None:
        super().__init__("torch_dist", 1)
        self._device = device
        self._beat = beat
        self._ranks = world.writers()

    def save(self, sharded_state_dict: Any, checkpoint_dir: Any) -> None:
        by_key, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        self._staged = strategies.mcore_to_pyt_state_dict(by_key), _Writer(checkpoint_dir, self._beat, self._ranks)

    def write(self) -> dict[str, Digest]:
        """What `save` leaves to do."""
        world.device(self._device.type)  # each thread has a current GPU of its own
        tensors, writer = self._staged
        del self._staged
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False)
        checkpoint.save(tensors, storage_writer=writer, planner=planner, process_group=self._ranks)
        return {name: digest for own in world.gather(writer.files.digests, self._ranks) for name, digest in own.items()}


class _Writer(checkpoint.FileSystemWriter):
    def __init__(self, folder: Path, beat: _Beat, ranks: Any) -> None:
        super().__init__(folder)
        self.files = _BeatingFiles(beat)
        self.fs = self.files
        self._beat, self._ranks = beat, ranks

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        finally:
            world.await_others(self._beat, self._ranks)  # torch would wait for the slowest in silence


class _BeatingFiles(FileSystem):
    def __init__(self, beat: _Beat) -> None:
        self._beat = beat
        self.digests: dict[str, Digest] = {}
        """Of the files that were written, by name."""

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        super().rename(path, new_path)
        self.digests[Path(new_path).name] = self.digests.pop(Path(path).name)

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        file = _BeatingFile(path, mode, self._beat)
        with io.BufferedWriter(file) if file.writable() else io.BufferedReader(file) as stream:
            yield stream
        if "w" in mode:
            self.digests[Path(path).name] = file.digester.digest()


class _BeatingFile(io.FileIO):
    """It takes one stretch at a time, and the buffer around it comes back for the rest."""

    def __init__(self, path: str | os.PathLike[str], mode: str, beat: _Beat) -> None:
        super().__init__(path, mode)
        self._beat, self._unsynced = beat, 0
        self.digester = Digester()

    def write(self, data: Any) -> int:
        stretch = memoryview(data)[:_STRETCH]
        written = super().write(stretch)
        self.digester.update(stretch[:written])
        self._unsynced += written
        if self._unsynced >= _MOST_UNSYNCED:
            os.fdatasync(self.fileno())
            self._unsynced = 0
        self._beat()
        return written

    def readinto(self, buffer: Any) -> int:
        self._beat()
        return super().readinto(memoryview(buffer)[:_STRETCH])
