"""A data set's rows as a stream of scored groups. Each row is trained on once, also where the run is interrupted."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from tp.device import world
from tp.inference.inbox import Scoring
from tp.inference.letters import StreamPlan
from tp.inference.quota import can_wait
from tp.inference.request import Progress, oldest_version, tokens_in
from tp.inference.sampler import GroupRequest, Sampler
from tp.loop import saved_rollouts
from tp.loop.data_loader import DataLoader, EncodedRow
from tp.loop.saved_rollouts import SavedGroup
from tp.runs.checkpoints import step_of
from tp.runs.log import say

_G = TypeVar("_G")
Prompt = EncodedRow[list[int]]


@dataclass(frozen=True)
class Label:
    prompt: Prompt
    batch: int
    """Which of the data loader's batches had it, from 1. In a plain synchronous run that is the step."""


@dataclass(frozen=True)
class ScoredBatch(Generic[_G]):
    """This rank's share."""

    groups: list[_G]
    rejected: list[_G]
    """Useless groups, whose place others have taken."""
    discarded: int
    """Tokens from a checkpoint that were of no use."""


class GroupStream(Generic[_G]):
    """Every rank makes the same calls. A group stays with the rank that read its row."""

    def __init__(
        self,
        sampler: Sampler,
        loader: DataLoader[list[int]],
        plan: StreamPlan,
        entries: Callable[[Label], Sequence[Any]],
        scoring: Scoring,
        last_step: int,
    ) -> None:
        """``entries`` gives one for each episode of a group, and ``scoring`` is handed the same label."""
        assert plan.size
        self._loader = loader
        self.size = plan.size
        self._sampler = sampler
        self._plan = plan
        self._stream = sampler.stream(plan, scoring)
        self._entries = entries
        self._last_step = last_step
        self._outstanding = 0
        """All ranks' groups that have been read, and have been in no batch."""
        self._batches = 0
        self._discarded = 0

    @property
    def steps_in_hand(self) -> int:
        """How many steps the groups fill that have been read and not yet trained."""
        return math.ceil(self._outstanding / self.size)

    def read_ahead(self) -> bool:
        """Reads the rows that the next step may begin. Returns whether there is such a step."""
        plan = self._plan
        steps_left = self._last_step - self._sampler.version
        if steps_left <= 0:
            return False
        in_flight = max(self.size, plan.in_flight) + (self.size if plan.overlaps else 0)
        wanted = min(in_flight, self.size * steps_left) + plan.replacements * (2 if plan.overlaps else 1)
        while self._outstanding < wanted:
            if (prompts := self._loader.take(self.size)) is None:
                break
            self._outstanding += self._loader.last_taken
            self._batches += 1
            for prompt in prompts:
                self._offer(Label(prompt, self._batches))
        return self._outstanding > 0

    def next(self) -> ScoredBatch[_G]:
        """The groups of the step that is being taken."""
        stream = self._stream
        stream.ask(batches_left=self._last_step - self._sampler.version)
        batch = stream.wait()
        self._outstanding -= len(batch.groups) + len(batch.rejected)
        kept = [stream.take(number) for number in batch.groups if stream.owns(number)]
        rejected = [stream.take(number) for number in batch.rejected if stream.owns(number)]
        discarded = self._discarded + sum(group.discarded for group in kept + rejected)
        self._discarded = 0
        return ScoredBatch([group.scored for group in kept], [group.scored for group in rejected], discarded)

    def close(self) -> None:
        self._stream.close()

    def save(self, checkpoint: Path) -> Mapping[str, Any]:
        groups = [SavedGroup(own.label.prompt.number, own.label.batch, own.progress) for own in self._stream.progress()]
        files = saved_rollouts.write_shares(checkpoint, saved_rollouts.new_folder(checkpoint), groups)
        return self._loader.state() | {"batches": self._batches, "rollouts": files}

    def restore(self, saved: Mapping[str, Any], checkpoint: Path) -> None:
        """On any number of ranks."""
        step = step_of(checkpoint)
        self._loader.restore(saved, checkpoint)
        self._batches = saved.get("batches", step)  # a checkpoint of tp 0.1 holds no groups
        groups = saved_rollouts.read_share(checkpoint, saved.get("rollouts", []))
        began = [(oldest_version(group.progress), group.number) for group in groups]
        fresh_enough = self._fresh_enough([pair for theirs in world.gather(began) for pair in theirs], step)
        offered = too_long = 0
        for group in groups:
            prompt = self._loader.read(group.number) if self._loader.reaches(group.number) else None
            progress = group.progress if prompt and group.number in fresh_enough else {}
            if not progress:
                self._discarded += sum(map(tokens_in, group.progress.values()))
            if prompt:
                self._offer(Label(prompt, group.batch), progress)
                offered += 1
            elif self._loader.reaches(group.number):
                too_long += 1
        tokens = sum(tokens_in(progress) for group in groups for progress in group.progress.values())
        offered, too_long, tokens = map(sum, zip(*world.gather((offered, too_long, tokens)), strict=True))
        self._outstanding = offered
        self._loader.dropped += too_long
        if tokens and world.rank() == 0:
            say(f"the checkpoint holds {offered:,} groups that are not yet trained, with {tokens:,} sampled tokens")

    def _fresh_enough(self, began: list[tuple[int | None, int]], step: int) -> set[int]:
        """The groups that can be trained within the bound on age, which a resumed run may have lowered."""
        versions: list[int] = []
        numbers = set()
        for version, number in sorted((version, number) for version, number in began if version is not None):
            if can_wait([*versions, version], self.size, step + 1, self._plan.max_age):
                versions.append(version)
                numbers.add(number)
        return numbers

    def _offer(self, label: Label, saved: dict[int, Progress] | None = None) -> None:
        prompt = label.prompt
        entries = self._entries(label)
        saved = {episode: progress for episode, progress in (saved or {}).items() if episode < len(entries)}
        self._stream.offer(GroupRequest(prompt.number, entries, len(prompt.tokens), label), saved)
