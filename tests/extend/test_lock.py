"""plugins.lock.json, and the copy of a plugin that a job runs."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fixtures.python import finished
from tp.extend import registry
from tp.lab.plugins import Pin, PluginLock
from tp.runs.metrics import read_metrics

METHOD = """
class Config(tp.Section):
    step: int = tp.setting(1, "Where it logs.")

def run(job):
    job.log(job.config.step, {{"edition": {edition}}})

@tp.hookimpl
def tp_recipes():
    return [tp.Recipe(name="mine/mine", summary="", schema=__name__ + ":Config", run=__name__ + ":run")]
"""


@pytest.fixture
def lock(tp, lab, plant):
    plant("mine", METHOD.format(edition=1))
    for name in ("x", "free"):
        assert tp("new", name, "--method", "mine").code == 0
    (listed,) = (one for one in tp("plugin", "ls", "--json").json() if one["name"] == "mine")
    lock = PluginLock(lab.experiment("x").folder)
    lock.write({"mine": Pin("mine", "1.0", listed["digest"])})
    assert tp("validate", "x").code == 0
    return lock


@pytest.mark.parametrize(
    ("edition", "version", "complaint"), [(2, "1.0", "its installed code has changed"), (1, "1.1", "1.1 is installed")]
)
def test_other_code_than_the_locked_is_not_submitted(tp, lab, plant, lock, edition, version, complaint):
    plant("mine", METHOD.format(edition=edition), version)
    code, _, err = tp("submit", "x", "--profile", "local:1")
    assert code == 2 and complaint in err and "tp plugin install mine --exp x" in err
    assert tp("validate", "free").code == 0 and not list(lab.runs.glob("x-*"))


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "plugins": [{"name": 1}]}', "<<<<<<< HEAD"])
def test_a_damaged_lock_is_named(tp, lock, text):
    lock.file.write_text(text)
    for command in (("validate", "x"), ("plugin", "install", "mine", "--exp", "x")):
        code, _, err = tp(*command)
        assert code == 2 and "plugins.lock.json: this lock is damaged" in err
    assert lock.file.read_text() == text


def test_a_lock_saved_on_windows_holds(tp, lock):
    lock.file.write_text(lock.file.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert tp("validate", "x").code == 0


def test_a_missing_plugin_can_be_taken_out_of_the_lock(tp, lock):
    lock.write(lock.read() | {"gone": Pin("gone", "2", "sha256:0")})
    assert "the plugin gone 2 is not installed" in tp("validate", "x").err
    assert tp("plugin", "remove", "gone", "--exp", "x").code == tp("validate", "x").code == 0
    assert list(lock.read()) == ["mine"]


def test_a_plugin_stays_while_another_experiment_is_locked_to_it(tp, lab, lock):
    assert tp("new", "fork", "--from", "x").code == 0
    assert "stays installed for fork" in tp("plugin", "remove", "mine", "--exp", "x").out
    assert not lock.file.exists() and list(lab.experiment("fork").plugins.read()) == ["mine"]


@pytest.mark.parametrize("arguments", [["tp-slurm"], ["pytest"], ["mine", "--exp", "free"], ["mine", "--exp", "none"]])
def test_remove_refuses_what_is_not_its_to_remove(tp, lock, arguments):
    assert tp("plugin", "remove", *arguments).code == 2 and lock.read()


@pytest.mark.slow
@pytest.mark.slurm
def test_an_upgrade_changes_neither_a_queued_job_nor_its_resumption(tp, lab, plant, lock, slurm):
    (lab.root / "profiles/held.yaml").write_text("inherits: cpu\nsetup: ['until [ -e go ]; do sleep 0.1; done']\n")
    folder = Path(tp("submit", "x", "--profile", "held:1", "--json").json()["dir"])
    try:
        module = plant("mine", METHOD.format(edition=2), "2.0")
        plant("rival", METHOD.format(edition=3))
    finally:
        (lab.root / "go").touch()
    tp("job", "logs", folder.name, "--follow")
    assert read_metrics(folder) == [{"step": 1, "edition": 1}]

    module.unlink()
    shutil.rmtree(module.with_name("mine.dist-info"))
    registry.forget()
    finished(tp("job", "resume", folder.name, "-s", "step=2", "--wait", "--json"))
    assert read_metrics(folder)[1] == {"step": 2, "edition": 1}
    assert json.loads(lock.file.read_text())["plugins"][0]["version"] == "1.0"
