"""Where a rank's episodes come back to. A thread scores each group as soon as it is whole, while others are sampled."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tp.device.mail import Mail
from tp.inference import letters
from tp.inference.letters import Played, Unfinished, Verdict
from tp.inference.request import Progress

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Scoring:
    score: Callable[[list[tuple[Any, list[Any]]]], Sequence[Any]] = lambda groups: [results for _, results in groups]
    """Takes some groups, each as its label and its episodes' results, and gives something for each."""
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
        self._scoring = threading.Lock()
        self._wake = threading.Event()
        self._watched: set[int] = set()
        self._dropped: set[int] = set()
        self._error: BaseException | None = None
        # It lasts as long as the rank, since the processes that a thread starts for rewards would end with it.
        threading.Thread(target=self._serve, daemon=True).start()

    def watch(self, stream: int) -> None:
        """Until `unwatch`, the thread looks for letters."""
        self._watched.add(stream)
        self._wake.set()

    def unwatch(self, stream: int) -> None:
        with self._reading:
            self._watched.discard(stream)

    def drop(self, stream: int) -> None:
        """Returns when none of the stream's groups is being scored, so that the rewards' processes can end."""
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

    def take(self, stream: int, number: int, beat: Callable[[], None]) -> OwnGroup:
        """Waits for the group's score."""
        beat()
        while not self.groups[stream, number].done.wait(_POLL_SECONDS):
            self.check()
        return self.groups.pop((stream, number))

    def _serve(self) -> None:
        try:
            while True:
                self._wake.wait(_POLL_SECONDS if self._watched else None)
                self._wake.clear()
                with self._reading:
                    if self._watched:
                        self._file_all()
                    whole, self._whole = self._whole, []
                for stream in sorted({stream for stream, _ in whole}):
                    with self._scoring:
                        if stream not in self._dropped:
                            self._score(stream, sorted(number for own, number in whole if own == stream))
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

    def _score(self, stream: int, numbers: list[int]) -> None:
        groups = [self.groups[stream, number] for number in numbers]
        scoring = groups[0].scoring
        played = [(group.label, [group.results[i] for i in range(group.size)]) for group in groups]
        for number, group, scored in zip(numbers, groups, scoring.score(played), strict=True):
            group.scored = scored
            if scoring.is_useful:
                self._mail.send(letters.SCHEDULER, Verdict(stream, number, scoring.is_useful(scored)))
            group.done.set()
