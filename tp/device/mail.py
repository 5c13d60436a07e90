"""Letters between any of a job's ranks, for which neither the sender nor the receiver waits.

They lie in queues of torch's rendezvous store, whose server is a thread of the first rank that needs no Python.
"""

import os
import pickle
import time
from collections import deque
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import cloudpickle
import torch.distributed as dist

from tp.device.world import PATIENCE
from tp.errors import JobError

_PART = 4 << 20
"""The server refuses a value of over 8 MiB."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01


class PeerGone(JobError):
    """The rank at the other end has exited."""


@dataclass(frozen=True)
class _InParts:
    keys: list[str]


def connect(prefix: str) -> Any:
    """A new connection to the store. The trainer's first rank has started the server, for its own world."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=PATIENCE)
    return dist.PrefixStore(prefix, store)


class Mail:
    """One sender's letters to one address keep their order. Any thread may call it."""

    def __init__(self, store: Any | None) -> None:
        """A job of one rank needs no store."""
        self._store = store
        self._own: dict[str, deque[Any]] = {}

    def claim(self, address: str) -> None:
        """This process is the one that reads there. Its own letters to that address are then not copied."""
        self._own[address] = deque()

    def send(self, address: str, letter: object) -> None:
        if address in self._own:
            self._own[address].append(letter)
            return
        assert self._store is not None
        data = cloudpickle.dumps(letter)
        try:
            if len(data) > _PART:
                parts = {f"part/{uuid4()}": data[at : at + _PART] for at in range(0, len(data), _PART)}
                for key, part in parts.items():
                    self._store.set(key, part)
                data = pickle.dumps(_InParts([*parts]))
            self._store.queue_push(address, data)
        except dist.DistError:
            raise _gone() from None

    def flush(self) -> None:
        """Returns when all that this process has sent can be received."""
        self._waiting("nobody")  # the server answers a connection's requests in order

    def receive(self, address: str) -> list[Any]:
        """All that has come."""
        own = self._own[address]
        letters = [own.popleft() for _ in range(len(own))]
        return letters + [self._pop(address) for _ in range(self._waiting(address))]

    def _waiting(self, address: str) -> int:
        try:
            return 0 if self._store is None else int(self._store.queue_len(address))
        except dist.DistError:
            raise _gone() from None

    def _pop(self, address: str) -> Any:
        assert self._store is not None
        try:
            letter = pickle.loads(self._store.queue_pop(address))
            if not isinstance(letter, _InParts):
                return letter
            data = b"".join(self._store.get(key) for key in letter.keys)
            for key in letter.keys:
                self._store.delete_key(key)
        except dist.DistError:
            raise _gone() from None
        return pickle.loads(data)


class Backoff:
    """The pauses of a loop that looks for letters. They grow while none comes."""

    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE

    def sleep(self) -> None:
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def reset(self) -> None:
        self._pause = _FIRST_PAUSE


def _gone() -> PeerGone:
    return PeerGone("lost the connection to rank 0; see the log")
