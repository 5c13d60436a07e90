"""The README's and the methods' examples work, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from tests.lab.test_manual import blocks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_first_job(tp, lab, monkeypatch):
    _, commands = blocks("../README.md", "sh")
    *before, submit, follow = (shlex.split(line, comments=True) for line in commands.replace(" && ", "\n").splitlines())
    for program, *arguments in before:
        if program == "cd":
            monkeypatch.chdir(*arguments)
        else:
            assert tp(*arguments).code == 0
    Path("experiments/my-grpo/config.yaml").write_text(*blocks("../README.md", "yaml"))
    assert tp("validate", "my-grpo") == (0, "", "")
    assert "--gres=gpu:h200:8" in tp(*submit[1:], "--dry-run").out
    assert "there is no run my-grpo" in tp(*follow[1:]).err


@pytest.mark.parametrize("page", ["grpo.md", "sft.md", "dpo.md", "pool.md"])
def test_a_methods_commands(tp, lab, page):
    for line in "".join(blocks(page, "sh")).splitlines():
        code, _, err = tp(*shlex.split(line)[1:])
        assert code == 0 and all("checkpoints may take" in one for one in err.splitlines()), line  # that is the disk's


def test_the_lora_example(tp, experiment):
    experiment(*blocks("models.md", "yaml"))
    assert tp("validate", "x", "--profile", "h200:8") == (0, "", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
