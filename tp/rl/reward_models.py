"""Rewards that are models with a scalar head. The trainer holds them, and they score when a rollout is over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tp.data.config import TokenizerConfig
from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError
from tp.models import hub
from tp.models.shapes import read_config, read_shape
from tp.rewards.config import RewardConfig
from tp.rewards.scorer import Score, leaves_out
from tp.rl.config import RLConfig
from tp.rollout.episode import Episode
from tp.rollout.tasks import RunningTask
from tp.runs.job import Job
from tp.trainer.batch import Sample
from tp.trainer.trainer import Trainer

Played = tuple[Example, RunningTask, Sequence[Episode], Sequence[Score]]


def read_at_end(ids: Sequence[int]) -> Sample:
    """A value is of all that comes before a token, so one is added. It is never read."""
    return Sample([*ids, 0], [False] * len(ids) + [True])


@dataclass(frozen=True)
class _RewardModel:
    role: str
    name: str
    tokenizer: ChatTokenizer
    """Its own, with its own chat template."""
    pad_id: int | None
    positions: int

    def sample(self, example: Example, episode: Episode) -> Sample | str:
        """The conversation with its last reply, or why the model cannot read that."""
        messages = [*episode.asked, {"role": "assistant", "content": episode.turns[-1].text}]
        try:
            ids = self.tokenizer.whole(replace(example, chat_template_kwargs={}), messages)
        except InputError as error:
            return str(error)
        while len(ids) > 1 and ids[-1] == self.pad_id:  # transformers reads the last token that is not padding
            ids.pop()
        if len(ids) > self.positions:
            return f"the conversation is longer than the model's {self.positions} positions"
        return read_at_end(ids)

    def entries(self, task: RunningTask) -> dict[str, RewardConfig]:
        """The task's rewards that are this model, by their parts' names."""
        return {part: one for part, one in task.rewards.items() if one.is_model and one.model_name == self.name}


class RewardModels:
    def __init__(self, job: Job[RLConfig], trainer: Trainer) -> None:
        self._trainer = trainer
        self._scoring = job.config.scoring
        self._models: list[_RewardModel] = []
        for role, name in job.config._reward_models().items():
            folder = hub.fetch_config(name, job.context)
            config = read_config(folder)
            model = _RewardModel(
                role=role,
                name=name,
                tokenizer=ChatTokenizer(TokenizerConfig(), name, job.context),
                pad_id=config.get("text_config", config).get("pad_token_id"),
                positions=read_shape(folder).longest_sequence(in_vllm=False),
            )
            self._models.append(model)

    def add(self, groups: Sequence[Played]) -> list[list[Score]]:
        """The scores with each model's part. As other rewards do, they score only episodes that came to an outcome."""
        scores = [list(own) for *_, own in groups]
        for model in self._models:
            read = [
                {i: model.sample(example, one) for i, one in enumerate(episodes) if one.end == "outcome"}
                if model.entries(task)
                else {}
                for example, task, episodes, _ in groups
            ]
            samples = [[one for one in group.values() if isinstance(one, Sample)] for group in read]
            values = (value for group in self._trainer.values(samples, model=model.role) for [value] in group)
            for own, group, (_, task, *_) in zip(scores, read, groups, strict=True):
                for i, one in group.items():
                    result = next(values) if isinstance(one, Sample) else one
                    for part, entry in model.entries(task).items():
                        own[i] = self._added(own[i], part, entry, result)
        return scores

    def _added(self, score: Score, part: str, entry: RewardConfig, result: float | str) -> Score:
        if isinstance(result, str):
            errors = "; ".join(filter(None, [score.error, f"{part}: {result}"]))
            left_out = score.left_out or leaves_out(entry, self._scoring)
            return Score(score.total, score.parts | {part: 0.0}, errors, left_out)
        return replace(score, total=score.total + entry.weight * result, parts=score.parts | {part: result})
