"""One game in play: who sits where, what each is shown, and what the game is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from tp.config.schema import Context
from tp.data.order import draw
from tp.envs.calls import Reply
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import Answer
from tp.extend.class_config import ClassConfig
from tp.extend.environment import Action, Observation, Outcome, Task
from tp.inference.limits import Limits
from tp.inference.request import Response
from tp.methods.reinforce.components import ActionSamplerConfig, GameConfig
from tp.methods.reinforce.opponents import Endpoint, EndpointConfig, Player
from tp.process.futures import finished
from tp.rollout.conversation import TokenConversation
from tp.rollout.episode import Episode, EpisodeState, Move


@dataclass(frozen=True)
class Match:
    game: str
    number: int
    iteration: int
    """That of the learner's adapter."""
    players: tuple[Player, ...]
    task_seed: int
    seed: int

    @property
    def actors(self) -> list[int]:
        return [seat for seat, player in enumerate(self.players) if player.kind == "actor"]

    @property
    def opponents(self) -> list[int]:
        return [seat for seat, player in enumerate(self.players) if player.kind != "actor"]


@dataclass(frozen=True)
class Referee:
    """Begins matches. It travels to the engines as settings, and builds its components there."""

    games: Mapping[str, tuple[GameConfig, EnvironmentConfig]]
    action_sampler: ActionSamplerConfig
    endpoint: EndpointConfig
    context: Context
    _built: dict[int, Any] = field(default_factory=dict)

    def __call__(self, match: Match, limits: Limits) -> EpisodeState:
        return _MatchState(match, self, limits)

    def build(self, config: ClassConfig) -> Any:
        if id(config) not in self._built:
            self._built[id(config)] = config.build(self.context)
        return self._built[id(config)]


class _MatchState(EpisodeState):
    _length_key = "vllm_config.max_model_len"

    def __init__(self, match: Match, referee: Referee, limits: Limits) -> None:
        self._game, environment = referee.games[match.game]
        super().__init__(Task(seed=match.task_seed, players=len(match.players)), match.seed, environment, limits)
        self._players = match.players
        self._voter = referee.build(referee.action_sampler)
        self._template = referee.build(self._game.prompt_template)
        self._seats = [TokenConversation(limits.tokenizer, self._template.render) for _ in match.players]
        self._endpoint = partial(limits.keep, Endpoint, partial(Endpoint, referee.endpoint))

    def observe(self, answer: Answer) -> Move | Episode:
        if not isinstance(answer, Observation):
            return super().observe(answer)
        if answer.invalid and self._turns and self._game.invalid_move_loses:
            loser = self._turns[-1].seat
            rewards = tuple(-1.0 if seat == loser else 1.0 for seat in range(self.task.players))
            return super().observe(Outcome(rewards, invalid=True, reason=f"seat {loser} made an invalid move"))
        assert isinstance(answer.messages, list)
        *before, last = answer.messages
        last = last | {"content": self._template.prompt(last["content"], self.task.players)}
        return super().observe(replace(answer, messages=[*before, last]))

    def reply(self, responses: Sequence[Response]) -> Action | list[Reply]:
        if self._players[self._observation.seat].kind == "random":
            return super().reply(responses)
        actions = [self._template.action(response.text) for response in responses]
        chosen = self._voter.choose(actions) if len(actions) > 1 else 0
        action = super().reply([responses[chosen]])
        assert isinstance(action, Action)
        self._turns[-1] = replace(self._turns[-1], well_formed=actions[chosen] is not None)
        return action if actions[chosen] is None else replace(action, text=actions[chosen])

    def _ask(self, observation: Observation, seed: int, left: int | None) -> Move | Episode:
        player = self._players[observation.seat]
        if player.kind == "endpoint":
            return self._endpoint().ask(player.name, self._seats[observation.seat].show(observation))
        if player.kind == "random":
            if not observation.actions:
                return self._finish("error", "the game lists no legal actions, which the opponent random needs")
            return finished(Random(seed).choice(observation.actions))
        if not isinstance(asked := super()._ask(observation, seed, left), list):
            return asked
        adapter: Any = Path(player.folder) if player.folder else "base"
        request = replace(asked[0], adapter=adapter, temperature=player.temperature, top_k=player.top_k)
        count = self._voter.samples if player.kind == "actor" else 1
        return [replace(request, seed=draw(seed, i)) for i in range(count)]
