"""Every kind of component is named in the same three ways."""

import sys

import pytest

from tp.config.schema import Context
from tp.envs.config import EnvironmentConfig
from tp.extend.loading import load
from tp.rewards.config import RewardConfig

CODE = """
def brief(completion, most: int = 5):
    return len(completion) <= most


class Maze:
    def __init__(self, size: int = 3):
        self.size = size

    def reset(self, task): ...
    def step(self, action): ...
"""


@pytest.fixture
def context(tmp_path, monkeypatch):
    (tmp_path / "site/tp_mazes").mkdir(parents=True)
    (tmp_path / "site/tp_mazes/__init__.py").write_text("from .easy import Maze, brief")
    (tmp_path / "site/tp_mazes/easy.py").write_text(CODE)
    (tmp_path / "easy.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Context(tmp_path, tmp_path)
    for module in ("tp_mazes", "tp_mazes.easy"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("where", ["easy.py", "tp_mazes.easy", "tp_mazes"])
def test_code_in_the_lab_and_installed_code_load_alike(context, where):
    reward, reward_options = RewardConfig(name=f"{where}:brief", options={"most": 2}).load(context)
    environment, options = EnvironmentConfig(name=f"{where}:Maze").load(context)
    assert "tp_mazes" not in sys.modules  # the check read it, and did not run it
    assert load(reward.function)("abc", **reward_options) is False
    assert load(environment.factory)(**options).size == 3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tp_mazes.hard:brief", {}, "could not import tp_mazes.hard"),
        ("tp_mazes.easy:breif", {}, "did you mean brief?"),
        ("tp_mazes.easy:brief", {"most": "few"}, "a whole number"),
        ("tp_mazes.easy.brief", {}, "write tp_mazes.easy:brief"),
        ("sys:exit", {}, "sys has no Python source"),
    ],
)
def test_mistakes_in_an_import_path(context, name, options, message):
    (finding,) = RewardConfig(name=name, options=options).check(context)
    assert message in finding.message
