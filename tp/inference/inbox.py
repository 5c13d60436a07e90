"""Where a rank's episodes come back to. A group goes to be scored as soon as it is whole, while others are sampled."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tp.device.mail import Mail
from tp.inference import letters
from tp.inference.letters import Played, Unfinished, Verdict
from tp.inference.request import Progress
from tp.process.futures import finished

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Scoring:
    score: Callable[[Any, list[Any]], Future[Any]] | None = None
    """Takes a group's label and its episodes' results, and does not wait. Without it a group is those results."""
    is_useful: Callable[[Any], bool] | None = None
    """Is asked about that, where the stream replaces useless groups."""


@dataclass
class OwnGroup:
    label: Any
    size: int
    scoring: Scoring
    progress: dict[int, Progress] = field(default_factory=dict)
    """By episode, as far as it is known here."""
    discarded: int = 0
    """Saved tokens that its episodes had no use for."""
    results: dict[int, Any] = field(default_factory=dict)
    scored: Any = None
    done: threading.Event = field(default_factory=threading.Event)


class Inbox:
    def __init__(self, mail: Mail, rank: int) -> None:
        self._mail = mail
        self._address = letters.owner_address(rank)
        mail.claim(self._address)
        self.groups: dict[tuple[int, int], OwnGroup] = {}
        """By stream and number."""
        self._whole: list[tuple[int, int]] = []
        self._reading = threading.Lock()
        self._scoring = threading.RLock()
        self._wake = threading.Event()
        self._watched: set[int] = set()
        self._dropped: set[int] = set()
        self._error: BaseException | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def watch(self, stream: int) -> None:
        """Until `unwatch`, the thread looks for letters."""
        self._watched.add(stream)
        self._wake.set()

    def unwatch(self, stream: int) -> None:
        with self._reading:
            self._watched.discard(stream)

    def drop(self, stream: int) -> None:
        """From now on none of the stream's groups goes to be scored, so the rewards' processes can end."""
        self.unwatch(stream)
        with self._scoring:
            self._dropped.add(stream)

    def check(self) -> None:
        """Raises what the thread has."""
        if self._error:
            raise self._error

    def read(self) -> None:
        """Files the letters that have come."""
        with self._reading:
            self._file_all()
        self._wake.set()

    def are_scored(self, stream: int, numbers: Iterable[int], patience: float) -> bool:
        """Waits up to ``patience`` seconds for the scores of this rank's share of those groups."""
        deadline = time.monotonic() + patience
        own = [self.groups[stream, number] for number in numbers if (stream, number) in self.groups]
        scored = all(group.done.wait(deadline - time.monotonic()) for group in own)
        self.check()
        return scored

    def take(self, stream: int, number: int) -> OwnGroup:
        group = self.groups.pop((stream, number))
        assert group.done.is_set()
        return group

    def _serve(self) -> None:
        try:
            while True:
                self._wake.wait(_POLL_SECONDS if self._watched else None)
                self._wake.clear()
                with self._reading:
                    if self._watched:
                        self._file_all()
                    whole, self._whole = self._whole, []
                for stream, number in sorted(whole):
                    self._score(stream, number)
        except BaseException as error:
            self._error = error

    def _file_all(self) -> None:
        for parcel in self._mail.receive(self._address):
            for letter in parcel:
                self._file(letter)

    def _file(self, letter: Played | Unfinished) -> None:
        stream, number, episode = letter.key
        group = self.groups[stream, number]
        if episode in group.results:
            return  # an engine that had it before, whose letter came by a slower way
        group.progress[episode] = letter.progress
        if isinstance(letter, Played):
            group.results[episode] = letter.result
            group.discarded += letter.discarded
            if len(group.results) == group.size:
                self._whole.append((stream, number))

    def _score(self, stream: int, number: int) -> None:
        with self._scoring:
            if stream not in self._dropped:
                group = self.groups[stream, number]
                results = [group.results[i] for i in range(group.size)]
                future = group.scoring.score(group.label, results) if group.scoring.score else finished(results)
                future.add_done_callback(partial(self._note_score, stream, number))

    def _note_score(self, stream: int, number: int, future: Future[Any]) -> None:
        """In the thread that has completed the future."""
        with self._scoring:
            if stream in self._dropped:
                return
            group = self.groups[stream, number]
            try:
                group.scored = future.result()
                if is_useful := group.scoring.is_useful:
                    self._mail.send(letters.SCHEDULER, Verdict(stream, number, is_useful(group.scored)))
            except Exception as error:
                self._error = self._error or error
            group.done.set()
