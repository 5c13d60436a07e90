"""Rewards that are models with a scalar head. The trainer holds them, and they score when a rollout is over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tp.data.config import TokenizerConfig
from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError
from tp.models import hub
from tp.models.shapes import read_config, read_shape
from tp.rewards.scorer import Score, leaves_out, part_name
from tp.rl.config import RLConfig
from tp.rollout.episode import Episode
from tp.runs.job import Job
from tp.trainer.batch import Sample
from tp.trainer.trainer import Trainer

Played = tuple[Example, Sequence[Episode], Sequence[Score]]


def read_at_end(ids: Sequence[int]) -> Sample:
    """A value is of all that comes before a token, so one is added. It is never read."""
    return Sample([*ids, 0], [False] * len(ids) + [True])


@dataclass(frozen=True)
class _RewardModel:
    role: str
    name: str
    weight: float
    leaves_out: bool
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

    def added_to(self, score: Score, result: float | str) -> Score:
        if isinstance(result, str):
            errors = "; ".join(filter(None, [score.error, f"{self.name}: {result}"]))
            return Score(score.total, score.parts | {self.name: 0.0}, errors, score.left_out or self.leaves_out)
        return replace(score, total=score.total + self.weight * result, parts=score.parts | {self.name: result})


class RewardModels:
    def __init__(self, job: Job[RLConfig], trainer: Trainer, other_parts: Sequence[str]) -> None:
        self._trainer = trainer
        self._models: list[_RewardModel] = []
        for role, entry in job.config._reward_models().items():
            folder = hub.fetch_config(entry.model_name, job.context)
            config = read_config(folder)
            model = _RewardModel(
                role=role,
                name=part_name(entry.label or entry.name, [*other_parts, *self.weights]),
                weight=entry.weight,
                leaves_out=leaves_out(entry, job.config.scoring),
                tokenizer=ChatTokenizer(TokenizerConfig(), entry.model_name, job.context),
                pad_id=config.get("text_config", config).get("pad_token_id"),
                positions=read_shape(folder).longest_sequence(in_vllm=False),
            )
            self._models.append(model)

    @property
    def weights(self) -> dict[str, float]:
        return {model.name: model.weight for model in self._models}

    def add(self, groups: Sequence[Played]) -> list[list[Score]]:
        """The scores with each model's part. As other rewards do, they score only episodes that came to an outcome."""
        scores = [list(own) for _, _, own in groups]
        for model in self._models:
            read = [
                {i: model.sample(example, episode) for i, episode in enumerate(episodes) if episode.end == "outcome"}
                for example, episodes, _ in groups
            ]
            samples = [[one for one in group.values() if isinstance(one, Sample)] for group in read]
            values = (value for group in self._trainer.values(samples, model=model.role) for [value] in group)
            for own, group in zip(scores, read, strict=True):
                for i, one in group.items():
                    own[i] = model.added_to(own[i], next(values) if isinstance(one, Sample) else one)
        return scores
