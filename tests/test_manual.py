"""The README's and the methods' examples work, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.test_manual import blocks
from tp.config.keys import declared
from tp.extend.registry import find_recipe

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


def test_the_tutorial(tp, lab, monkeypatch):
    """Up to the submission, which needs the model. What the page shows of these commands is what they print."""
    page = (ROOT / "docs/tutorial.md").read_text()
    monkeypatch.setenv("COLUMNS", "100")
    printed = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page[: page.index("## 5.")], re.M | re.S):
        if language == "text":
            assert printed[-1] == block
        elif language != "sh":
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
        else:
            printed += [_shell(line, tp, monkeypatch) for line in block.splitlines()]
    assert "tp.node.supervisor" in tp("submit", "sums", "--profile", "local:1", "--dry-run").out


def _shell(line, tp, monkeypatch):
    program, *arguments = shlex.split(line)
    if program == "cd":
        return monkeypatch.chdir(*arguments)
    if program != "tp":
        return subprocess.check_output(line.replace("python", sys.executable), shell=True, text=True)
    code, out, err = tp(*arguments)
    assert code == 0, err
    return out + err


def test_the_page_on_failures_names_real_keys_and_messages():
    page = (ROOT / "docs/failures.md").read_text()
    source = "".join(file.read_text() for file in ROOT.glob("tp/**/*.py"))
    keys = set(re.findall(r"`((?:policy|scoring|environment)\.[\w.]+)`", page))
    assert keys and keys <= declared(find_recipe("grpo").load_schema()).keys()
    for message in ("hung, with no sign of life", "rank 0 did not start", "cannot write the checkpoint"):
        assert f"`{message}`" in page and message in source


@pytest.mark.parametrize("page", ["grpo.md", "sft.md", "dpo.md", "pool.md", "ppo.md", "distillation.md", "rm.md"])
def test_a_methods_commands(tp, lab, page):
    for line in "".join(blocks(page, "sh")).splitlines():
        code, _, err = tp(*shlex.split(line)[1:])
        assert code == 0 and all("checkpoints may take" in one for one in err.splitlines()), line  # that is the disk's


@pytest.mark.parametrize(
    "example", [one for page in ("models", "experts", "long-context") for one in blocks(f"{page}.md", "yaml")]
)
def test_the_examples_of_models(tp, experiment, example):
    experiment(example, method="sft" if "sft:" in example else "grpo")
    assert tp("validate", "x", "--profile", "h200:32") == (0, "", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
