"""What joins the trainer's ranks to a rollout pool, whose engines are torch.distributed worlds of their own.

Ranks are numbered over the whole job here, the trainer's first.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp.device.mail import PeerGone, connect
from tp.device.world import PATIENCE
from tp.plan.memory import BUCKET

_ALIGNMENT = 16


class WeightSyncGroup:
    """All of the job's ranks make one, at the same time. Its calls may come from several threads."""

    def __init__(self, rank: int, trainers: int, samplers: int, device: torch.device) -> None:
        self.trainers = trainers
        self.samplers = samplers
        self._rank = rank
        self._device = device
        self.store = connect("tp")
        self._mail: Any = dist.ProcessGroupGloo(self._under("mail"), rank, trainers + samplers, PATIENCE)
        self._weights: Any = None
        if rank == 0 or rank >= trainers:
            members = (self._under("weights"), max(0, rank - trainers + 1), 1 + samplers)
            if device.type == "cuda":
                self._weights = dist.ProcessGroupNCCL(*members, dist.ProcessGroupNCCL.Options())
            else:
                self._weights = dist.ProcessGroupGloo(*members, PATIENCE)

    def send(self, letters: Mapping[int, Any], tag: int) -> None:
        """Returns when each of those ranks has taken its letter."""
        parts = [(to, part) for to, value in letters.items() for part in _sized(value)]
        try:
            for work in [self._mail.send([part], to, tag) for to, part in parts]:
                work.wait()
        except RuntimeError:
            raise PeerGone(f"lost the connection to one of the ranks {sorted(letters)}; see the log") from None

    def receive(self, sender: int, tag: int) -> Any:
        try:
            self._mail.recv([size := torch.empty(1, dtype=torch.long)], sender, tag).wait()
            self._mail.recv([data := torch.empty(int(size), dtype=torch.uint8)], sender, tag).wait()
        except RuntimeError:
            raise PeerGone(f"lost the connection to rank {sender}; see the log") from None
        return pickle.loads(data.numpy().data)

    def broadcast(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """From the first rank to the whole pool. The trainer's other ranks read their stream, which it needs."""
        bucket: dict[str, Tensor] = {}
        filled = 0
        for name, tensor in weights:
            if self._rank == 0:
                if bucket and filled + tensor.nbytes > BUCKET:
                    self._emit(bucket)
                    bucket = {}
                    filled = 0
                bucket[name] = tensor
                filled += tensor.nbytes
        if bucket:
            self._emit(bucket)
        if self._rank == 0:
            self._emit({})  # which ends the broadcast

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """One broadcast, on each rank of the pool. A bucket lives as long as a tensor of it does."""
        while True:
            size = int(self._spread(torch.empty(1, dtype=torch.long)))
            contents = pickle.loads(self._spread(torch.empty(size, dtype=torch.uint8)).cpu().numpy().data)
            if not contents:
                return
            flat, tensors = self._bucket(contents)
            self._spread(flat)
            yield from tensors.items()

    def _emit(self, bucket: Mapping[str, Tensor]) -> None:
        contents = [(name, tensor.shape, tensor.dtype) for name, tensor in bucket.items()]
        for part in _sized(contents):
            self._spread(part)
        if bucket:
            flat, places = self._bucket(contents)
            for name, place in places.items():
                place.copy_(bucket[name])
            self._spread(flat)

    def _bucket(self, contents: list[tuple[str, torch.Size, torch.dtype]]) -> tuple[Tensor, dict[str, Tensor]]:
        """New bytes, and each tensor as a view of them."""
        sizes = [shape.numel() * dtype.itemsize for _, shape, dtype in contents]
        spans = [size + -size % _ALIGNMENT for size in sizes]
        flat = torch.empty(sum(spans), dtype=torch.uint8, device=self._device)
        parts = zip(contents, flat.split(spans), sizes, strict=True)
        return flat, {name: part[:size].view(dtype).view(shape) for (name, shape, dtype), part, size in parts}

    def _spread(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._device)
        self._weights.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor

    def _under(self, name: str) -> Any:
        return dist.PrefixStore(name, self.store)


def _sized(value: Any) -> tuple[Tensor, Tensor]:
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return torch.tensor([len(data)]), data
