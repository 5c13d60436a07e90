"""What the login node says of an environment, and the manual's examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tp import Action, Outcome, Task
from tp.lab.resolve import resolve

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/environments.md").read_text()
[GUESS] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
ALONE = "data: null\nrewards: []\ngrpo: {max_num_steps: 5}\n"
OTHERS = """
import absent
from dataclasses import dataclass

@dataclass
class Fields:
    size: int
    label: str = ""
    def reset(self, task): ...
    def step(self, action): ...

class Stepless:
    def reset(self, task): ...

class Heir(absent.Base):
    def step(self, action): ...
"""


@pytest.fixture(autouse=True)
def files(lab):
    (lab.root / "common/environments/guess.py").write_text(GUESS)
    (lab.root / "common/environments/others.py").write_text(OTHERS)
    (lab.root / "common/environments/torn.py").write_text("class A:\n  def")


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL), ids=["calculator", "guess"])
def test_the_manuals_configs(tp, experiment, text):
    experiment(text)
    assert tp("validate", "x") == (0, "", "")


def test_the_manuals_environment():
    exec(GUESS, names := {})
    guess = names["Guess"](highest=1)
    guess.reset(Task())
    assert guess.step(Action("one")).invalid
    assert guess.step(Action("5")).messages == "Lower."
    assert guess.step(Action(" 1\n")) == Outcome(1.0)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("calculater", "unknown environment calculater; did you mean calculator?"),
        ("guess", "did you mean common/environments/guess.py?"),
        ("calculator", "calculator takes its tasks from a data set"),
        ("gues.py", "there is no file gues.py"),
        ("torn.py", "torn.py:2: is not valid Python"),
        ("others.py", "write others.py:CLASS, and choose from Fields, Heir"),
        ("others.py:Field", "defines no class Field; did you mean Fields?"),
        ("others.py:Stepless", "others.py:12: Stepless needs a method step"),
        ("others.py:Fields", "environment.options.size: is required"),
        ("{name: guess.py, options: {higest: 3}}", "did you mean highest?"),
        ("{name: guess.py, options: {highest: many}}", "environment.options.highest: must be"),
        ("{name: guess.py, max_turns: 0}", "environment.max_turns is out of range"),
        ("null", "is required without an environment"),
    ],
)
def test_mistakes_are_found_on_the_login_node(tp, experiment, environment, message):
    experiment(f"environment: {environment}\n{ALONE}")
    code, _, err = tp("validate", "x")
    assert code == 2 and message in err and "config.yaml:" in err


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [("guess.py", "{}", {}), ("others.py:Fields", "{size: 3}", {"size": 3}), ("others.py:Heir", "{a: b}", {"a": "b"})],
)
def test_a_labs_class_gets_the_options_that_were_given(experiment, name, options, arguments):
    resolved = resolve(experiment(f"environment: {{name: '{name}', options: {options}}}\n{ALONE}"))
    assert resolved.config.environment.load(resolved.context)[1] == arguments


def test_without_data_the_inherited_reward_and_the_endless_run_are_pointed_out(tp, experiment):
    experiment("environment: guess.py\ndata: null")
    code, _, err = tp("validate", "x")
    assert code == 2 and "math needs a data set's answers" in err
    code, _, err = tp("validate", "x", "-s", "rewards=[]")
    assert code == 0 and "warning: grpo.max_num_steps" in err


def test_textarena_by_its_ids(tp, experiment):
    pytest.importorskip("tp_textarena")
    experiment(re.findall(r"```yaml\n(.*?)```", (ROOT / "plugins/tp-textarena/README.md").read_text(), re.DOTALL)[0])
    assert tp("validate", "x") == (0, "", "")
    code, _, err = tp("validate", "x", "-s", "environment.name=ConnectFour-v0-train")
    assert code == 2 and "needs 2 players" in err


def test_an_episodes_process_does_not_import_torch():
    code = "import sys, tp.envs.host, tp.envs.calculator; assert not {'torch', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
