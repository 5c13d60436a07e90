"""The examples in the manual work."""

import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    assert found
    return found


@pytest.mark.parametrize("page", ["lab.md", "config.md"])
def test_commands(tp, lab, monkeypatch, page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "cd":
            monkeypatch.chdir(*arguments)
        else:
            code, _, err = tp(*arguments)
            assert (program, code, err) == ("tp", 0, ""), line


def test_configs(tp, experiment):
    for number, text in enumerate(blocks("config.md", "yaml")):
        assert tp("validate", experiment(text, name=f"x{number}").name, "--profile", "h200:8") == (0, "", ""), text


def test_errors(tp, experiment):
    experiment("grpo:\n  num_generation: 8\n\n\npolicy:\n  generation:\n    top_p: 1.5", name="sums")
    assert [tp("validate", "sums").err] == blocks("config.md", "text")
