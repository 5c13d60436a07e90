"""The episodes that one engine has, and their requests. Only the engine's first rank keeps this account."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from tp.inference.batch import NOTHING_YET, BatchUpdate, ContinuousBatch, Submission
from tp.inference.letters import Assignment, Key, Played, StreamPlan, Unfinished
from tp.inference.limits import Limits
from tp.inference.players import Player
from tp.inference.request import Progress, Request, Response, tokens_in


@dataclass
class _Episode:
    assignment: Assignment
    plan: StreamPlan
    player: Player
    unused: Progress
    """What was saved of it. It is played from its start, and a request that is found here is not sampled again."""
    progress: Progress = field(default_factory=dict)
    turn: list[int] = field(default_factory=list)
    """The digests of the requests that it waits for."""
    requests: set[int] = field(default_factory=set)
    """Those that have not ended."""


@dataclass(frozen=True)
class _Request:
    key: Key
    request: Request
    digest: int


class LiveEpisodes:
    """Changes to the batch gather in `update`, which the engine then applies."""

    def __init__(self, limits: Limits, batch: ContinuousBatch) -> None:
        self._limits = limits
        self._batch = batch
        self._players: dict[Any, Player] = {}
        self._episodes: dict[Key, _Episode] = {}
        self._requests: dict[int, _Request] = {}
        self._held: set[int] = set()
        """Requests that are not in vLLM."""
        self._replies: dict[Key, list[Response]] = {}
        self._numbers = count()
        self.running: set[int] = set()
        """Streams."""
        self.update = BatchUpdate()

    @property
    def has_work(self) -> bool:
        return any(key.stream in self.running for key in self._episodes)

    @property
    def in_vllm(self) -> int:
        return len(self._requests) - len(self._held)

    @property
    def waits_for_others(self) -> bool:
        return any(player.waits_for_others for player in self._players.values())

    def start(self, assignment: Assignment, plan: StreamPlan) -> None:
        work = plan.work.of(assignment.entry)
        make = work.player
        if make not in self._players:
            self._players[make] = make(self._limits)
        player = self._players[make]
        self._episodes[assignment.key] = _Episode(assignment, plan, player, dict(assignment.saved))
        player.start(assignment.key, work, assignment.entry)

    def take(self, responses: Mapping[int, Response]) -> None:
        for number, response in responses.items():
            request = self._requests.pop(number)
            episode = self._episodes[request.key]
            episode.progress[request.digest] = response
            episode.requests.remove(number)
            self._reply_if_whole(episode)

    def play(self, patience: float = 0) -> list[tuple[int, Played]]:
        """Returns the episodes that have finished, each with its owner."""
        played = []
        while True:
            replies, self._replies = self._replies, {}
            for player in self._players.values():
                own = {key: some for key, some in replies.items() if self._episodes[key].player is player}
                replies = {key: some for key, some in replies.items() if key not in own}
                moves = player.advance(own, patience)
                for key, requests in moves.asks.items():
                    self._ask(self._episodes[key], requests)
                played += [self._finish(key, result) for key, result in moves.finished.items()]
            if not self._replies:  # or else saved responses have answered
                return played

    def submit(self) -> None:
        """Gives vLLM the held requests of the streams that are running, the oldest group's first."""
        due = [number for number in self._held if self._requests[number].key.stream in self.running]
        for number in sorted(due, key=lambda number: (self._requests[number].key, number)):
            held = self._requests[number]
            episode = self._episodes[held.key]
            room = self._limits.room(held.request)
            begun = episode.progress[held.digest]
            self.update.adds[number] = Submission(held.request, room, episode.plan.validation, begun)
            self._held.remove(number)

    def hold_all(self) -> None:
        """Takes every request out of vLLM, as for new weights."""
        self._hold(self._requests)

    def resume(self, stream: int) -> None:
        self.running.add(stream)
        for player in self._players.values():
            player.resume(stream)

    def pause(self, stream: int) -> None:
        self.running.discard(stream)
        self._hold(number for number, request in self._requests.items() if request.key.stream == stream)
        for player in self._players.values():
            player.pause(stream)

    def hand_back(self, most: int) -> list[tuple[Assignment, Unfinished]]:
        """The youngest episodes, with what they have so far."""
        movable = [key for key, one in self._episodes.items() if key.stream in self.running and one.plan.work.movable]
        returned = []
        for key in sorted(movable)[-most:]:
            episode = self._episodes[key]
            self._withdraw(episode)
            episode.player.drop(key)
            del self._episodes[key]
            progress = episode.unused | episode.progress
            returned.append((replace(episode.assignment, saved=progress), Unfinished(key, progress)))
        return returned

    def snapshot(self, stream: int) -> list[tuple[int, Unfinished]]:
        """What the stream's episodes have so far, each with its owner."""
        episodes = {key: episode for key, episode in self._episodes.items() if key.stream == stream}
        for episode in episodes.values():
            for number in episode.requests - self._held:
                episode.progress[self._requests[number].digest] = self._batch.so_far(number)
        return [(one.assignment.owner, Unfinished(key, one.unused | one.progress)) for key, one in episodes.items()]

    def tokens(self) -> dict[int, int]:
        """What each stream's requests need of the KV cache, where a group's prompt is kept once."""
        tokens: Counter[int] = Counter()
        groups = set()
        for number, request in self._requests.items():
            key = request.key
            episode = self._episodes[key]
            sampled = len(episode.progress[request.digest].ids) if number in self._held else self._batch.length(number)
            shared = episode.assignment.prompt_tokens if (key.stream, key.group) in groups else 0
            groups.add((key.stream, key.group))
            tokens[key.stream] += max(0, len(request.request.ids) - shared) + sampled
        return dict(tokens)

    def _ask(self, episode: _Episode, requests: list[Request]) -> None:
        episode.turn = [self._limits.digest(request) for request in requests]
        for request, digest in zip(requests, episode.turn, strict=True):
            episode.progress[digest] = episode.unused.pop(digest, NOTHING_YET)
            if episode.progress[digest].paused:
                number = next(self._numbers)
                self._requests[number] = _Request(episode.assignment.key, request, digest)
                self._held.add(number)
                episode.requests.add(number)
        self._reply_if_whole(episode)

    def _reply_if_whole(self, episode: _Episode) -> None:
        if not episode.requests:
            self._replies[episode.assignment.key] = [episode.progress[digest] for digest in episode.turn]

    def _finish(self, key: Key, result: Any) -> tuple[int, Played]:
        episode = self._episodes[key]
        self._withdraw(episode)  # one whose time is up may still be waiting for a reply
        del self._episodes[key]
        for_checkpoints = {} if episode.plan.validation else episode.progress
        return episode.assignment.owner, Played(key, result, for_checkpoints, tokens_in(episode.unused))

    def _withdraw(self, episode: _Episode) -> None:
        self._hold(episode.requests)
        self._replies.pop(episode.assignment.key, None)
        for number in episode.requests:
            del self._requests[number]
            self._held.remove(number)

    def _hold(self, numbers: Iterable[int]) -> None:
        for number in sorted(set(numbers) - self._held):
            request = self._requests[number]
            self._episodes[request.key].progress[request.digest] = self._batch.so_far(number)
            self._held.add(number)
            self.update.aborts.append(number)
