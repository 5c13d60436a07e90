"""Real TextArena games, through tp's interface."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import textarena
from textarena.envs.registration import ENV_REGISTRY
from tp_textarena import tp_environments
from tp_textarena.game import Game, move_in

from tp import Action, Observation, Outcome, Task

GAMES = {environment.name: environment for environment in tp_environments()}


def test_the_ids_are_textarenas_own():
    assert set(GAMES) == set(ENV_REGISTRY) - {"BabyAiText-v0"}  # which needs other packages


def test_listing_the_games_does_not_import_them():
    code = "import sys, tp_textarena; tp_textarena.tp_environments(); assert 'textarena' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_numbers_of_players_agree_with_each_games_state():
    root, seen = Path(textarena.__file__).parents[1], 0
    for name, environment in GAMES.items():
        file = root / (ENV_REGISTRY[name].entry_point.partition(":")[0].replace(".", "/") + ".py")
        if file.exists():
            states, seen = set(re.findall(r"(\w+State)\(", file.read_text(encoding="utf-8"))), seen + 1
            assert (environment.players == (1,)) == (states == {"SinglePlayerState"}), name
            assert (environment.players == (2,)) == (states == {"TwoPlayerState"}), name
    assert seen > 700


def play(name, seed):
    game, chance = Game(name, invalid_retries=0), random.Random(seed)
    results = [game.reset(Task(seed=seed, players=2))]
    while isinstance(results[-1], Observation):
        results.append(game.step(Action(chance.choice(results[-1].actions))))
    return results


@pytest.mark.parametrize("version", ["", "-train", "-raw"])
@pytest.mark.parametrize("game", ["ConnectFour", "SimpleTak", "TicTacToe", "KuhnPoker", "Nim"])
def test_listed_moves_play_a_game_to_its_end(game, version):
    for seed in range(5):
        *observations, outcome = results = play(f"{game}-v0{version}", seed)
        assert not any(result.invalid for result in results)
        assert {observation.seat for observation in observations} == {0, 1}
        assert all(observation.fresh == (version != "-raw") for observation in observations)
        assert sorted(outcome.reward) in ([-1, 1], [0, 0]) and outcome.reason
        assert results == play(f"{game}-v0{version}", seed)


def test_an_invalid_move_is_reported_whether_or_not_it_is_forgiven():
    game = Game("ConnectFour-v0-train")
    game.reset(Task(players=2))
    again = game.step(Action("[col 9]"))
    assert (again.seat, again.invalid) == (0, True)
    assert not game.step(Action("[col 3]")).invalid

    game = Game("ConnectFour-v0-train", invalid_retries=0)
    game.reset(Task(players=2))
    outcome = game.step(Action("[col 9]"))
    assert (outcome.reward, outcome.invalid) == ([-1, 1], True)


def test_a_single_player_game_takes_its_own_arguments():
    game = Game("GuessTheNumber-v0-train", game={"min_number": 7, "max_number": 7})
    assert "between 7 and 7" in game.reset(Task()).messages
    outcome = game.step(Action(r"Not [3] but \boxed{7}"))
    assert isinstance(outcome, Outcome) and outcome.reward == [1]


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("<think>[1]?</think> [2]", "[2]"),
        (r"\boxed{1} or \boxed{[col 2]}", "[col 2]"),
        (r"\boxed{ 0 3 }", "[0 3]"),
        ("", ""),
    ],
)
def test_the_move_in_a_reply(reply, move):
    assert move_in(reply) == move
