"""An episode: the record of a finished one, and the rules and limits of one in play."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal, Self

from tp.data.example import Message
from tp.data.order import draw
from tp.envs.calls import Calls, Reply
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import Answer
from tp.errors import InputError
from tp.extend.environment import Action, Observation, Outcome, Task
from tp.extend.reward import Completion
from tp.inference.limits import Limits
from tp.inference.request import Request, Response
from tp.process.futures import finished, then
from tp.rewards.scorer import Score, Scorer
from tp.rollout.conversation import EMPTY, TokenConversation, Trace

End = Literal["outcome", "turns", "tokens", "error"]


@dataclass(frozen=True)
class EpisodeTurn:
    seat: int
    shown: list[Message]
    """What was new to the player."""
    text: str
    tokens: int
    room: int
    """The most tokens that it could have had."""
    truncated: bool
    reward: float = 0.0
    invalid: bool = False
    well_formed: bool = True
    """Whether an action could be read from the text, where a prompt template looks for one."""


@dataclass(frozen=True)
class Episode:
    turns: list[EpisodeTurn]
    traces: list[list[Trace]]
    """Of each seat."""
    rewards: list[float]
    """Of each seat, with those of its turns."""
    asked: list[Message]
    """The conversation that the last reply answered."""
    end: End = "outcome"
    reason: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of_reply(cls, messages: list[Message], ids: Sequence[int], response: Response, room: int) -> Self:
        """A prompt and its response, with no environment."""
        turn = EpisodeTurn(0, messages, response.text, len(response.ids), room, response.truncated)
        return cls([turn], [[EMPTY.then(ids, response)]], [0.0], messages)

    @property
    def tokens(self) -> int:
        return sum(turn.tokens for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.end in ("turns", "tokens") or any(turn.truncated for turn in self.turns)

    def completion(self, task: Task) -> Completion:
        """The last reply, for rewards."""
        last = self.turns[-1]
        return Completion(last.text, self.asked, task.answer, task.extra, self.tokens, last.truncated)

    def numbers(self) -> dict[str, float]:
        """What is logged of an episode in an environment."""
        numbers = {"episode_errors": float(self.end == "error")}
        if self.end == "error":
            return numbers
        numbers |= {"turns": len(self.turns), "sequences": sum(map(len, self.traces))}
        numbers["reward/environment"] = fmean(self.rewards)
        numbers |= {"unfinished": self.end != "outcome", "invalid_moves": fmean(turn.invalid for turn in self.turns)}
        return numbers | {f"env/{name}": value for name, value in self.metrics.items()}

    def transcript(self) -> dict[str, object]:
        """For `tp job samples`: the first observation, and all that followed."""
        messages = [
            message | ({"seat": turn.seat} if len(self.rewards) > 1 else {})
            for turn in self.turns
            for message in (*turn.shown, {"role": "assistant", "content": turn.text})
        ]
        first = len(self.turns[0].shown) if self.turns else 0
        outcome = self.reason if self.end != "error" else None
        return {"prompt": messages[:first], "completion": messages[first:], "outcome": outcome or None}


def score_episodes(
    scorer: Scorer | None, task: Task, episodes: Sequence[Episode], batch: int = 0
) -> Future[list[Score]]:
    """A single player's reward from the environment, plus the run's rewards for the reply that brought the outcome.

    The episodes are one group, and ``batch`` is as in `Scorer.submit`.
    """
    ended = [episode.completion(task) for episode in episodes if episode.end == "outcome"]

    def totals(scored: list[list[Score]]) -> list[Score]:
        scores = iter(scored[0])
        return [total(episode, next(scores, None) if episode.end == "outcome" else None) for episode in episodes]

    def total(episode: Episode, score: Score | None) -> Score:
        if episode.end == "error":
            return Score(0.0, {}, episode.reason, left_out=True)
        score = score or Score(0.0, {})
        return replace(score, total=score.total + episode.rewards[0])

    return then(scorer.submit([ended], batch) if scorer else finished([list[Score]()]), totals)


Move = list[Request] | Future[str]
"""What a turn waits for: vLLM, or the text of an outside player, who fails with an `InputError`."""


class EpisodeState:
    """An episode in play. Call `observe` and `reply` in turn, until the first gives the finished episode.

    The policy has every seat. A subclass may seat others.
    """

    _length_key = "policy.max_total_sequence_length"

    def __init__(
        self,
        task: Task,
        seed: int,
        config: EnvironmentConfig,
        limits: Limits,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        like: Request | None = None,
    ) -> None:
        """Its requests have the limits of ``like``."""
        self._like = like or Request((), seed)
        self._chat_template_kwargs = chat_template_kwargs or {}
        self.task = task
        self.config = config
        self._seed = seed
        self._limits = limits
        self._seats = [
            TokenConversation(limits.tokenizer, chat_template_kwargs=chat_template_kwargs) for _ in range(task.players)
        ]
        self._turns: list[EpisodeTurn] = []
        self._asked: list[Message] = []
        self._room = 0

    def observe(self, answer: Answer) -> Move | Episode:
        if isinstance(answer, str):
            return self._finish("error", answer)
        if isinstance(answer, Calls):
            return self._finish("error", "the environment agent is for a single player, and not for self-play")
        if isinstance(answer, Outcome):
            self._turns[-1] = replace(self._turns[-1], invalid=answer.invalid)
            assert isinstance(answer.reward, tuple)
            return replace(self._finish("outcome", answer.reason, answer.reward), metrics=answer.metrics)
        if self._turns:
            self._turns[-1] = replace(self._turns[-1], reward=answer.reward, invalid=answer.invalid)
        left = self._tokens_left()
        if ended := self._over_limit(1, left):
            return ended
        self._observation = answer
        return self._ask(answer, draw(self._seed, len(self._turns)), left)

    def reply(self, responses: Sequence[Response]) -> Action | list[Reply]:
        seat, shown, [response] = self._observation.seat, self._observation.messages, responses
        assert isinstance(shown, list)
        self._asked = self._seats[seat].messages
        action = self._seats[seat].reply(response)
        self._turns.append(EpisodeTurn(seat, shown, action.text, len(response.ids), self._room, response.truncated))
        return action

    def _ask(self, observation: Observation, seed: int, left: int | None) -> Move | Episode:
        try:
            ids = self._seats[observation.seat].ask(observation)
        except InputError as error:
            return self._finish("error", str(error))
        request = replace(self._request(ids, seed, left), known_routes=self._seats[observation.seat].known_routes)
        self._room = self._limits.room(request)
        return self._without_room(len(ids)) or [request]

    def _request(self, ids: Sequence[int], seed: int, most: int | None) -> Request:
        return replace(self._like, ids=ids, seed=seed, max_tokens=most)

    def _tokens_left(self) -> int | None:
        most = self.config.max_tokens
        return max(0, most - sum(turn.tokens for turn in self._turns)) if most else None

    def _over_limit(self, replies: int, left: int | None) -> Episode | None:
        """Where the episode cannot have that many more."""
        if len(self._turns) + replies > self.config.max_turns:
            end: End = "turns" if self._turns else "error"
            return self._finish(end, f"reached environment.max_turns ({self.config.max_turns})")
        if left == 0:
            return self._finish("tokens", f"reached environment.max_tokens ({self.config.max_tokens})")
        return None

    def _without_room(self, tokens: int) -> Episode | None:
        if tokens < self._limits.length:
            return None
        reason = f"{tokens} tokens leave no room for a reply in {self._length_key} ({self._limits.length})"
        return self._finish("tokens" if self._turns else "error", reason)

    def _finish(self, end: End, reason: str, final: tuple[float, ...] = ()) -> Episode:
        rewards = list(final or [self.config.unfinished_reward] * len(self._seats))
        for turn in self._turns:
            rewards[turn.seat] += turn.reward
        return Episode(self._turns, [seat.traces for seat in self._seats], rewards, self._asked, end, reason)
