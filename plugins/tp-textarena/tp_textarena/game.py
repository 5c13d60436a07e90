"""One game of TextArena, as an episode."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import textarena

from tp import Action, Observation, Outcome, Task

_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")


def _free_cells(state: Mapping[str, Any]) -> list[object]:
    return [i for i, cell in enumerate(cell for row in state["board"] for cell in row) if not cell]


_MOVES: dict[str, Callable[[Mapping[str, Any]], list[object]]] = {
    "ConnectFour": lambda state: [f"col {i}" for i, cell in enumerate(state["board"][0]) if cell == "."],
    "KuhnPoker": lambda state: list(state["current_legal_action_tree"]),
    "Nim": lambda state: [f"{pile} {n + 1}" for pile, size in enumerate(state["piles"]) for n in range(size)],
    "SimpleTak": _free_cells,
    "TicTacToe": _free_cells,
}


def move_in(reply: str) -> str:
    """A game takes the first brackets that it finds, and those may be a move that the player only considered."""
    reply = reply.rpartition("</think>")[2]
    if not (boxes := _BOX.findall(reply)):
        return reply.strip()
    return boxes[-1] if "[" in boxes[-1] else f"[{boxes[-1].strip()}]"


class Game:
    def __init__(self, name: str, invalid_retries: int | None = None, game: Mapping[str, Any] | None = None) -> None:
        self._game = textarena.make(name, **game or {})
        self._retries = invalid_retries
        self._moves = _MOVES.get(name.partition("-")[0], lambda _: [])
        self._invalid = False

    def reset(self, task: Task) -> Observation:
        self._game.reset(num_players=task.players, seed=task.seed)
        self._state = state = self._game.state
        if self._retries is not None:
            state.error_allowance = self._retries
        report = state.set_invalid_move

        def notice(*args: Any, **kwargs: Any) -> Any:  # the state forgets an invalid move that it has forgiven
            self._invalid = True
            return report(*args, **kwargs)

        state.set_invalid_move = notice
        return self._observe()

    def step(self, action: Action) -> Observation | Outcome:
        self._invalid, seat = False, self._state.current_player_id
        done, _ = self._game.step(move_in(action.text))
        if not done:
            return self._observe()
        rewards, facts = self._game.close()
        by_seat = [rewards[player] for player in range(self._state.num_players)]
        return Outcome(by_seat, invalid=self._invalid, reason=facts[seat].get("reason") or "")

    def _observe(self) -> Observation:
        seat, seen = self._game.get_observation()
        if not (whole := isinstance(seen, str)):
            names = self._state.role_mapping
            seen = "\n".join(
                text if sender == textarena.GAME_ID else f"[{names.get(sender, f'Player {sender}')}] {text}"
                for sender, text, _ in seen
                if sender != seat  # its own moves are in its conversation already
            )
        moves = [f"[{move}]" for move in self._moves(self._state.game_state)]
        return Observation(seen.strip(), seat=seat, fresh=whole, actions=moves, invalid=self._invalid)
