"""`tp.check_plugin` finds what a plugin's author gets wrong."""

from importlib import import_module

import pytest

import tp

REWARD = """
class Options(tp.Section):
    scale: float = tp.setting(..., "A factor.")

async def score(group, scale):
    return [scale * len(one.text) + one.extra["bonus"] for one in group]

@tp.hookimpl
def tp_rewards():
    return [tp.Reward(name="mine", function=__name__ + ":score", options=__name__ + ":Options", group=True)]
"""
ENVIRONMENT = """
import random

class Game:
    def reset(self, task):
        return tp.Observation(str(random.Random(task.seed).random()))

    def step(self, action):
        return tp.Outcome(1)

@tp.hookimpl
def tp_environments():
    return [tp.Environment(name="game", factory=__name__ + ":Game")]
"""
RECIPE = """
@tp.hookimpl
def tp_recipes():
    return [tp.Recipe(name="my/way", summary="", schema="tp:Section", run="os.path:isdir", flags={})]
"""
GOOD = REWARD + ENVIRONMENT + RECIPE


def check(plant, text):
    plant("mine", text)
    tp.check_plugin(import_module("planted_mine"), options={"mine": {"scale": 2}}, extra={"bonus": 1})


@pytest.mark.slow
def test_each_fault_is_listed(plant):
    check(plant, GOOD)
    faults = {
        ("for one in group]", "for one in group[1:]]"): "gave 3 scores for 4 completions",
        ('scale * len(one.text) + one.extra["bonus"]', "one.text"): "return a finite number",
        ('tp.setting(..., "A factor.")', "1"): "the key scale has no description",
        ("random.Random(task.seed).random()", "random.random()"): "derive every random draw from task.seed",
        ('name="game"', 'name="calculator"'): "the name is taken",
        ("os.path:isdir", "os:getcwd"): "must be a function of one argument",
        (", flags={}", ""): "--model sets policy.model_name, which the schema lacks",
        ("import random", "import random, sys; sys.modules.setdefault('torch', sys) if sys.argv[0] == '-c' else 0"): (
            "without torch: imports torch"
        ),
    }
    text = GOOD
    for old, new in faults:
        text = text.replace(old, new)
    with pytest.raises(AssertionError) as raised:
        check(plant, text)
    assert [fault for fault in faults.values() if fault not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("scale * len(one.text)", "scale / len(one.text)", "ZeroDivisionError"),
        ("tp.Outcome(1)", "('done', 1)", "instead of an Observation or an Outcome"),
        ("tp_environments", "tp_envs", "unknown hook tp_envs"),
    ],
)
def test_code_that_fails_is_reported(plant, old, new, fault):
    with pytest.raises(AssertionError, match=fault):
        check(plant, GOOD.replace(old, new))
