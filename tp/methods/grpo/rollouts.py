"""Groups of scored responses: how they are sampled, and what is logged of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tp.data.order import draw
from tp.device import world
from tp.extend.reward import Completion
from tp.methods.feed import Row
from tp.methods.grpo.config import GRPOConfig
from tp.methods.grpo.loss import overlong_penalty
from tp.methods.training import Training
from tp.rewards.scorer import Score, Scorer
from tp.rollout.sampler import Request, Response
from tp.runs.job import Job

Prompt = Row[list[int]]


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    responses: list[Response]
    scores: list[Score]
    rewards: list[float]
    """The scores' totals, after shaping."""

    @property
    def all_equal(self) -> bool:
        return min(self.rewards) == max(self.rewards)


@dataclass(frozen=True)
class Rollouts:
    job: Job
    training: Training
    scorer: Scorer

    def sample(self, prompts: Sequence[Prompt], *, validation: bool = False) -> list[Group]:
        config: GRPOConfig = self.job.config
        size = 1 if validation else config.grpo.num_generations_per_prompt
        requests = [
            Request(prompt.tokens, draw(config.grpo.seed, self.training.step, validation, prompt.number, i))
            for prompt in prompts
            for i in range(size)
        ]
        flat = iter(self.training.sampler.generate(requests, validation=validation))
        sampled = [(prompt, list(islice(flat, size))) for prompt in prompts]
        with self.training.clock.phase("score"):
            scored = self.scorer.score([[_completion(prompt, one) for one in some] for prompt, some in sampled])
        limit = config.policy.generation.max_new_tokens or config.policy.max_total_sequence_length
        groups = []
        for (prompt, responses), scores in zip(sampled, scored, strict=True):
            room = min(limit, config.policy.max_total_sequence_length - len(prompt.tokens))
            penalties = [overlong_penalty(len(one.ids), room, config.grpo.reward_shaping) for one in responses]
            rewards = [score.total + penalty for score, penalty in zip(scores, penalties, strict=True)]
            groups.append(Group(prompt, responses, scores, rewards))
        return groups

    def fill(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        """Dynamic sampling. Returns the groups to train on, and all that were sampled."""
        config = self.job.config.grpo
        wanted, rounds = config.num_prompts_per_step, 1
        while len(useful := _numbers([g for g in groups if not g.all_equal])) < wanted:
            if rounds == config.dynamic_sampling_max_gen_batches or (more := self.training.feed.take(wanted)) is None:
                break
            groups = groups + self.sample(more)
            rounds += 1
        kept = set((useful or _numbers(groups))[:wanted])
        return [group for group in groups if group.prompt.number in kept], groups

    def report(self, groups: Sequence[Group], split: str) -> dict[str, float]:
        """Keeps the first few completions, and returns the means over all ranks."""
        values: dict[str, list[float]] = defaultdict(list)
        shown, most = [], self.job.config.grpo.samples_to_log
        for group in groups:
            example = group.prompt.example
            for response, score, reward in zip(group.responses, group.scores, group.rewards, strict=True):
                numbers = {"reward": reward, "response_length": len(response.ids), "truncated": response.truncated}
                numbers |= {"reward_errors": score.error is not None}
                for name, value in (numbers | {f"reward/{name}": part for name, part in score.parts.items()}).items():
                    values[name].append(value)
                if split == "validation":
                    values["accuracy"].append(score.total)
                if len(shown) < most:
                    prompt = self.training.tokenizer.decode(group.prompt.tokens)
                    texts = {"prompt": prompt, "completion": response.text, "answer": example.answer}
                    shown.append(
                        (group.prompt.number, {"split": split, **texts, "reward": reward, "error": score.error})
                    )
            if split == "train":
                values["all_equal_groups"].append(group.all_equal)
        everyones = sorted((entry for theirs in world.gather(shown) for entry in theirs), key=lambda entry: entry[0])
        self.job.log_samples(self.training.step, [sample for _, sample in everyones[:most]])
        return world.means(values)


def _numbers(groups: Sequence[Group]) -> list[int]:
    """The prompts of these groups and of the other ranks', in the run's order."""
    return sorted(number for theirs in world.gather([group.prompt.number for group in groups]) for number in theirs)


def places(groups: Sequence[Group]) -> tuple[list[int], int]:
    """Each group's place among all ranks' groups, and how many those are."""
    order = {number: place for place, number in enumerate(_numbers(groups))}
    return [order[group.prompt.number] for group in groups], len(order)


def _completion(prompt: Prompt, response: Response) -> Completion:
    example = prompt.example
    return Completion(
        response.text, example.prompt, example.answer, example.extra, len(response.ids), response.truncated
    )
