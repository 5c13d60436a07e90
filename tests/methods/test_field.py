"""The example experiments read the public data that they are meant for."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.field


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gsm8k", "gsm8k/train.jsonl"),
        ("instructions", "instructions/instruction-data-with-preference.json"),
        ("preferences", "instructions/instruction-data-with-preference.json"),
    ],
)
def test_an_example_validates_on_its_data(tp, field_data, monkeypatch, name, file):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert tp("validate", name, "--profile", "h200:8", "--train-data", field_data / file) == (0, "", "")
