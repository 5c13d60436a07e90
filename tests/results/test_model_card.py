"""The card's settings, for a run that was resumed with others."""

import pytest

from tp.results.model_card import _settings
from tp.runs.records import Attempt, History

SETTINGS = {"sft.seed": 1, "optimizer.lr": 0.1, "optimizer.lr_floor": 0.01}


@pytest.fixture
def resumed(make_run):
    """After step 2, on more devices and with another rate."""
    run = make_run("r")
    first = run.launch.but(inputs={"overrides": ["sft.seed=1"]})
    second = first.but(profile="cpu:2", inputs={"overrides": ["sft.seed=1", "+optimizer.lr=0.1", "logger.x=1"]})
    run.save(run.record.but(launches=(first, second)))
    attempts = (Attempt(launch=0, started=1, nodes="n"), Attempt(launch=1, started=2, nodes="n", checkpoint=2))
    History(attempts=attempts).write(run.dir / "history.json")
    return run


def test_weights_from_before_the_resume_do_not_get_its_values(resumed):
    text = _settings(resumed, 2, SETTINGS)
    assert "It ran on `cpu:1`." in text
    assert "after this step: `optimizer.lr`." in text
    assert text.endswith("|---|\n| `sft.seed` | `1` |\n| `optimizer.lr_floor` | `0.01` |\n")


def test_later_weights_say_since_when_a_value_holds(resumed):
    text = _settings(resumed, 3, SETTINGS)
    assert "It ran on `cpu:2`. Up to step 2, it had other values for `optimizer.lr`." in text
    assert "| `optimizer.lr` | `0.1` |" in text
