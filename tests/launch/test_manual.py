"""The examples in the pages on jobs, sites and sweeps."""

import re
import shlex
from pathlib import Path

import pytest

from tp.cluster.site import Site

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert found
    return found


def run_commands(tp, page, experiment):
    for line in "".join(blocks(page, "sh")).replace("my-run", experiment).splitlines():
        code, out, err = tp(*shlex.split(line)[1:])
        assert code == 0 and out, f"{line}\n{err}"


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("page", ["jobs.md", "sites.md"])
def test_commands(slurm, toy, tp, page):
    run_commands(tp, page, "toy")


def test_sweeps(experiment, tp):
    run_commands(tp, "sweeps.md", experiment().name)


def test_profiles(lab, experiment, tp, monkeypatch):
    monkeypatch.setenv("HF_HOME", "")  # so that it is put back
    name = experiment().name
    for text in blocks("sites.md", "yaml"):
        (file := lab.root / text.split()[1]).write_text(text)
        code, _, err = tp("submit", name, "--profile", file.stem, "--dry-run")
        assert code == 0, err


def test_every_key_of_a_profile_is_described():
    page = (DOCS / "sites.md").read_text()
    for key, field in Site.model_fields.items():
        assert re.search(rf"^\| `{key}` \|.*\| {re.escape(field.description.rstrip('.'))} \|$", page, re.MULTILINE), key
