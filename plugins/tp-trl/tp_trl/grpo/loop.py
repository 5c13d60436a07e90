"""trl/grpo on one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import trl
from accelerate.utils import gather_object
from datasets import Dataset

from tp import Completion, Example, InputError, Job
from tp.data.chat_template import open_thinking
from tp.rewards.scorer import Scorer
from tp_trl.session import Session

_SHOWN = 8


def run(job: Job) -> None:
    config = job.config
    template = config.tokenizer.chat_template_kwargs
    session = Session(job, trl.GRPOConfig, shuffle_dataset=config.data.shuffle, chat_template_kwargs=template)
    train, validation = session.data.train, session.data.validation
    if len(train) < (prompts := session.arguments.generation_batch_size // config.num_generations):
        raise InputError(f"a step takes {prompts} prompts, and the data has {len(train)}; lower the batch size")
    with Scorer(config.rewards, config.scoring, job.context) as scorer:
        rewards = _Rewards(session, scorer)
        datasets = _dataset(train, "train"), validation and _dataset(validation, "validation")
        session.train(trl.GRPOTrainer, *datasets, reward_funcs=rewards.total)


def _dataset(examples: Sequence[Example], split: str) -> Dataset:
    rows = [{"prompt": example.prompt, "split": split, "row": row} for row, example in enumerate(examples)]
    return Dataset.from_list(rows, on_mixed_types="use_json")


@dataclass(frozen=True)
class _Rewards:
    session: Session
    scorer: Scorer

    def total(
        self,
        completion_ids: list[list[int]],
        split: list[str],
        row: list[int],
        log_metric: Callable[[str, float], None],
        trainer_state: Any,
        **_: Any,
    ) -> list[float]:
        """TRL may spread a prompt's completions over ranks, and a reward may want to see them together."""
        job, arguments = self.session.job, self.session.arguments
        examples = getattr(self.session.data, split[0])
        size = (split[0] == "validation" and arguments.num_generations_eval) or arguments.num_generations
        every = gather_object([self._completion(ids, examples[n]) for ids, n in zip(completion_ids, row, strict=True)])
        groups = [every[start : start + size] for start in range(0, len(every), size)]
        share = groups[len(groups) * job.rank // job.world_size : len(groups) * (job.rank + 1) // job.world_size]
        scores = gather_object([score for group in self.scorer.score(share) for score in group])
        for name in scores[0].parts:
            log_metric(f"reward/{name}", fmean(score.parts[name] for score in scores))
        log_metric("reward_errors", sum(score.error is not None for score in scores))
        samples = [
            {"split": split[0], "prompt": one.prompt, "completion": one.text, "answer": one.answer, "reward": s.total}
            for one, s in zip(every[:_SHOWN], scores, strict=False)
        ]
        job.log_samples(trainer_state.global_step + (split[0] == "train"), samples)
        return [score.total for score in scores[job.rank * len(row) : (job.rank + 1) * len(row)]]

    def _completion(self, ids: list[int], example: Example) -> Completion:
        tokenizer = self.session.tokenizer
        ended = bool(ids) and ids[-1] in (tokenizer.eos_token_id, tokenizer.pad_token_id)
        text = tokenizer.decode([token for token in ids[: len(ids) - ended] if token < len(tokenizer)])
        arguments = self.session.arguments.chat_template_kwargs or {}
        asked = tokenizer.apply_chat_template(example.prompt, add_generation_prompt=True, tokenize=False, **arguments)
        text = open_thinking(asked) + text
        return Completion(text, example.prompt, example.answer, example.extra, len(ids), truncated=not ended)
