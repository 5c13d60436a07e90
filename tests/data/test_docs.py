"""The examples in docs/data.md and docs/rewards.md work as they are written."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from tp import Completion
from tp.extend.registry import components
from tp.lab.resolve import resolve
from tp.rewards.scorer import Scorer

PAGES = "".join((Path(__file__).parents[2] / "docs" / name).read_text() for name in ("data.md", "rewards.md"))


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES, re.DOTALL)


@pytest.fixture(autouse=True)
def files(lab, save_rows):
    save_rows([{"question": "2 + 2?", "answer": 4}] * 20, "lab/train.jsonl")
    save_rows([{"question": "Who?", "answers": {"text": ["I"]}}], "lab/squad.jsonl")
    save_rows([{"completion": "4", "answer": 4}], "lab/completions.jsonl")
    for code in blocks("python"):
        save_rows(code, "lab/" + code.splitlines()[0].removeprefix("# "))


def with_data(text):
    return text if text.startswith("data:") else text + "data: {train: {data_path: train.jsonl}}"


@pytest.mark.parametrize("text", blocks("yaml"), ids=range(len(blocks("yaml"))))
def test_configs(tp, experiment, text):
    experiment(with_data(text))
    assert (result := tp("validate", "x")).code == 0, result.err


@pytest.mark.slow
@pytest.mark.parametrize("command", "".join(blocks("sh")).splitlines())
def test_commands(tp, command):
    assert (result := tp(*shlex.split(command)[1:])).code == 0, result.err


def test_formats(tp, save_rows):
    rows = re.findall(r"^\| `([^`]+)` \| `(\{.*\})` \|$", PAGES, re.MULTILINE)
    assert len(rows) == 6
    for name, row in rows:
        save_rows(row, "lab/row.jsonl")
        assert tp("data", "row.jsonl", "--json").json()["format"] == name


def test_the_labs_rewards(experiment):
    resolved = resolve(experiment(with_data(next(text for text in blocks("yaml") if "style.py" in text))), None, [])
    with Scorer(resolved.config.rewards, resolved.config.scoring, resolved.context) as scorer:
        assert [score.total for score in scorer.score([[Completion("because"), Completion("no")]])[0]] == [1, 0.1]


def test_the_packaged_reward(tp, lab, monkeypatch):
    monkeypatch.syspath_prepend(lab.root)
    (reward,) = importlib.import_module("sonnets").tp_rewards()
    monkeypatch.setitem(components("rewards"), reward.name, reward)
    assert tp("score", "completions.jsonl", "--reward", "sonnet", "-o", "lines=1", "--json").json() == [1]


def test_the_packaged_layout(tp, lab, save_rows, monkeypatch):
    monkeypatch.syspath_prepend(lab.root)
    (layout,) = importlib.import_module("german").tp_data_layouts()
    monkeypatch.setitem(components("data_layouts"), layout.name, layout)
    save_rows([{"frage": "2 + 2?", "antwort": 4}], "lab/german.jsonl")
    assert tp("data", "german.jsonl", "--json").json()["rows"][0]["answer"] == "4"
