"""The built-in buffers. Both remove what they give out, and evict at random."""

from collections import Counter
from collections.abc import Container, Sequence
from random import Random

from tp.selfplay.base import BaseBuffer, Turn


class StepBuffer(BaseBuffer):
    def add(self, turns: Sequence[Turn], random: Random) -> None:
        self.turns.extend(turns)
        self.take(len(self.turns) - self.max_buffer_size, random)

    def take(self, count: int, random: Random) -> list[Turn]:
        return [self.turns.pop(random.randrange(len(self.turns))) for _ in range(count)]


class EpisodeBuffer(BaseBuffer):
    """It never splits a game, so it and its batches may be less than one game over their sizes."""

    def add(self, turns: Sequence[Turn], random: Random) -> None:
        self.turns.extend(turns)
        spare = len(self.turns) - self.max_buffer_size
        evicted = set()
        if spare > 0:
            for episode, length in self._shuffled(random):
                spare -= length
                if spare < 0:
                    break
                evicted.add(episode)
        self._remove(evicted)

    def take(self, count: int, random: Random) -> list[Turn]:
        chosen = set()
        for episode, length in self._shuffled(random):
            if count <= 0:
                break
            chosen.add(episode)
            count -= length
        return self._remove(chosen)

    def _shuffled(self, random: Random) -> list[tuple[int, int]]:
        lengths = list(Counter(turn.episode for turn in self.turns).items())
        return random.sample(lengths, len(lengths))

    def _remove(self, episodes: Container[int]) -> list[Turn]:
        removed = [turn for turn in self.turns if turn.episode in episodes]
        self.turns[:] = [turn for turn in self.turns if turn.episode not in episodes]
        return removed
