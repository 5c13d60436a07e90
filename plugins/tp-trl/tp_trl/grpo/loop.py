"""trl/grpo on one rank."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import trl
from accelerate.utils import gather_object
from datasets import Dataset

from tp import Completion, Example, InputError, Job
from tp.data.chat_template import open_thinking
from tp.rewards.failures import say_failures
from tp.rewards.scorer import Score, Scorer, reward_failures
from tp.rewards.tracebacks import log_traceback
from tp_trl.session import Session

_SHOWN = 8


def run(job: Job) -> None:
    config = job.config
    template = config.tokenizer.chat_template_kwargs
    session = Session(job, trl.GRPOConfig, shuffle_dataset=config.data.shuffle, chat_template_kwargs=template)
    train, validation = session.data.train, session.data.validation
    if len(train) < (prompts := session.arguments.generation_batch_size // config.num_generations):
        raise InputError(f"a step takes {prompts} prompts, and the data has {len(train)}; lower the batch size")
    with Scorer(config.rewards, config.scoring, job.context, partial(log_traceback, job)) as scorer:
        rewards = _Rewards(session, scorer)
        datasets = _dataset(train, "train"), validation and _dataset(validation, "validation")
        trainer = session.trainer(_Trainer, *datasets, reward_funcs=rewards.total)
        # Beside the tokenizer's end token, TRL stops at the model's own and at the one that ends a turn.
        rewards.end_ids.update([*trainer.eos_token_ids, session.tokenizer.pad_token_id])
        session.train(trainer)


class _Trainer(trl.GRPOTrainer):
    """TRL 1.20 leaves a completion without a reward out of the baseline, but not the KL term or the normaliser."""

    def _calculate_rewards(self, *arguments: Any) -> Any:
        rewards = super()._calculate_rewards(*arguments)
        ranks = self.accelerator
        self._scored = ~rewards.isnan().all(dim=1).chunk(ranks.num_processes)[ranks.process_index]
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        mask = batch["completion_mask"] * self._scored.unsqueeze(1)  # as TRL masks a truncated one
        return batch | {"completion_mask": mask, "num_items_in_batch": self.accelerator.gather(mask.sum()).sum()}


def _dataset(examples: Sequence[Example], split: str) -> Dataset:
    rows = [{"prompt": example.prompt, "split": split, "row": row} for row, example in enumerate(examples)]
    return Dataset.from_list(rows, on_mixed_types="use_json")


@dataclass(frozen=True)
class _Rewards:
    session: Session
    scorer: Scorer
    end_ids: set[int] = field(default_factory=set)

    def total(
        self,
        completion_ids: list[list[int]],
        split: list[str],
        row: list[int],
        log_metric: Callable[[str, float], None],
        trainer_state: Any,
        **_: Any,
    ) -> list[float | None]:
        """TRL may spread a prompt's completions over ranks, and a reward may want to see them together."""
        job, arguments = self.session.job, self.session.arguments
        examples = getattr(self.session.data, split[0])
        size = (split[0] == "validation" and arguments.num_generations_eval) or arguments.num_generations
        every = gather_object([self._completion(ids, examples[n]) for ids, n in zip(completion_ids, row, strict=True)])
        groups = [every[start : start + size] for start in range(0, len(every), size)]
        share = groups[len(groups) * job.rank // job.world_size : len(groups) * (job.rank + 1) // job.world_size]
        scores = gather_object([score for group in self.scorer.score(share) for score in group])
        kept = [score for score in scores if not score.left_out]
        for name in kept[0].parts if kept else ():
            log_metric(f"reward/{name}", fmean(score.parts[name] for score in kept))
        log_metric("reward_errors", sum(score.error is not None for score in scores))
        self._log(trainer_state.global_step + (split[0] == "train"), split[0], every, scores)
        return [_reward(score) for score in scores[job.rank * len(row) : (job.rank + 1) * len(row)]]

    def _log(self, step: int, split: str, completions: list[Completion], scores: list[Score]) -> None:
        job = self.session.job
        samples = []
        for one, score in _worth_showing(completions, scores):
            texts = {"split": split, "prompt": one.prompt, "completion": one.text, "answer": one.answer}
            samples.append(texts | {"reward": _reward(score), "error": score.error})
        job.log_samples(step, samples)
        if job.rank == 0:
            for kind, errors in reward_failures(scores).items():
                say_failures(step, split, kind, Counter(filter(None, errors)), len(errors))

    def _completion(self, ids: list[int], example: Example) -> Completion:
        tokenizer = self.session.tokenizer
        ended = bool(ids) and ids[-1] in self.end_ids
        text = tokenizer.decode([token for token in ids[: len(ids) - ended] if token < len(tokenizer)])
        arguments = self.session.arguments.chat_template_kwargs or {}
        asked = tokenizer.apply_chat_template(example.prompt, add_generation_prompt=True, tokenize=False, **arguments)
        text = open_thinking(asked) + text
        return Completion(text, example.prompt, example.answer, example.extra, len(ids), truncated=not ended)


def _reward(score: Score) -> float | None:
    return None if score.left_out else score.total


def _worth_showing(completions: list[Completion], scores: list[Score]) -> list[tuple[Completion, Score]]:
    """The best, the worst, and others from all over the batch, in which a prompt's completions are neighbours."""
    by_reward = sorted(range(len(scores)), key=lambda place: scores[place].total)
    spread = range(0, len(scores), max(1, len(scores) // _SHOWN))
    places = list(dict.fromkeys([*by_reward[-1:], *by_reward[:1], *spread]))[:_SHOWN]
    return [(completions[place], scores[place]) for place in sorted(places)]
