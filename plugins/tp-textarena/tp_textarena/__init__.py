"""Registers TextArena's games. Importing TextArena takes seconds, so their ids are read from its source."""

import re
from collections.abc import Sequence
from importlib.metadata import distribution
from typing import Any

from tp import Environment, Section, hookimpl, setting

_REGISTRATION = re.compile(r'^register_with_versions\(\s*id="([^"]+)",\s*entry_point="textarena\.envs\.(\w+)', re.M)
_SOLO = re.findall(
    r"\w+",
    """Bandit Blackjack Countdown Crosswords Cryptarithm FifteenPuzzle FrozenLake Game2048 GuessTheNumber GuessWho
    Hangman Klondike LightsOut LogicPuzzle Mastermind Minesweeper PegJump RushHour Secretary Set Slitherlink Sokoban
    Sudoku ThreeCardMonte TowerOfHanoi TwentyQuestions UltimateTexasHoldem WordLadder WordSearch Wordle""",
)
_MANY = ("LiarsDice", "MarketEntryGame", "Poker", "PublicGoodsGame", "ScorableGames", "Snake", "Surround")
# By the game's folder. All others are for two.
_PLAYERS: dict[str, Sequence[int]] = {
    **dict.fromkeys(_SOLO, (1,)),
    **dict.fromkeys(_MANY, range(2, 16)),
    **dict.fromkeys(("Briscola", "Golf"), (2, 3, 4)),
    **dict.fromkeys(("ThreePlayerGOPS", "ThreePlayerIPD", "ThreePlayerTicTacToe"), (3,)),
    **dict.fromkeys(("Codenames", "SettlersOfCatan"), (4,)),
    "CharacterConclave": range(3, 16),
    "Santorini": (2, 3),
    "SecretMafia": range(6, 16),
    "Taboo": range(4, 16, 2),
}


class Options(Section):
    invalid_retries: int | None = setting(
        None, "Invalid moves in a row that a player may take back; null is the game's own rule.", ge=0
    )
    game: dict[str, Any] = setting({}, "Arguments of the game's constructor, over those that its id stands for.")


@hookimpl
def tp_environments() -> list[Environment]:
    source = distribution("textarena").locate_file("textarena/envs/__init__.py").read_text(encoding="utf-8")
    return [
        Environment(
            name=game + version,
            summary=f"TextArena's {folder}",
            factory="tp_textarena.game:Game",
            options="tp_textarena:Options",
            arguments={"name": game + version},
            players=_PLAYERS.get(folder, (2,)),
        )
        for game, folder in _REGISTRATION.findall(source)
        for version in ("", "-train", "-raw")
    ]
