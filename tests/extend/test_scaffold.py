"""From `tp plugin new`, through pip, to a trained model."""

import json
import re
import sys
from importlib.metadata import version

import pytest
import yaml

from tests.fixtures.python import finished
from tests.support.jobs import SUMS, merged, write_rows
from tp.runs.metrics import read_metrics


@pytest.mark.parametrize("name", ["9lives", "a b", "x;y", "ü", "-", "a.b", "pytest", "math", "taken"])
def test_a_name_that_would_do_harm_is_refused(tp, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    assert tp("plugin", "new", "--kind", "reward", "--", name).code == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


def scaffold(tp, python, folder, kind):
    source = folder / f"my-{kind}"
    assert tp("plugin", "new", source, "--kind", kind).code == 0
    python.ok("-m", "pytest", "-q", "-p", "no:hypothesispytest", cwd=source)
    return source


def train(lab, python, model, config):
    """The ranks' Python doesn't have the plugins, so they can only come from the snapshot."""
    config = merged(config, {"policy": {"model_name": str(model), "max_total_sequence_length": 256}})
    (lab.root / "experiments/x/config.yaml").write_text(json.dumps(config))
    (lab.root / "profiles/here.yaml").write_text(f"inherits: local\ndevice: cpu\npython: {sys.executable}\n")
    steps = read_metrics(finished(python.tp("submit", "x", "--profile", "here:1", "--wait", "--json")))
    assert [row["step"] for row in steps] == [1, 2] and any(row["train/grad_norm"] > 0 for row in steps)
    return steps


@pytest.mark.slow
def test_a_new_recipe_passes_its_test_installs_and_trains(tp, lab, python, tiny_model, tmp_path):
    python.ok("-m", "tp", "plugin", "install", scaffold(tp, python, tmp_path, "recipe"))
    python.ok("-m", "tp", "new", "x", "--method", "my-recipe")
    python.ok("-m", "tp", "plugin", "install", "my-recipe", "--exp", "x")
    config = {"method": {"max_num_steps": 2}, "policy": {"train_global_batch_size": 4}}
    first, _ = train(lab, python, tiny_model, config | {"data": {"train": write_rows(lab.root / "rows.jsonl", SUMS)}})
    assert 0 < first["train/probability"] < 0.1


@pytest.mark.slow
def test_a_new_environment_and_a_new_reward_pass_their_tests_install_and_train(tp, lab, python, tiny_model, tmp_path):
    tp("new", "x", "--method", "grpo")
    config = {"policy": {"generation": {"max_new_tokens": 8}}}
    for kind in ("environment", "reward"):
        source = scaffold(tp, python, tmp_path, kind)
        python.ok("-m", "tp", "plugin", "install", source, "--exp", "x")
        config |= yaml.safe_load(re.search("```yaml(.*)```", (source / "README.md").read_text(), re.S)[1])
    config["grpo"] = {"max_num_steps": 2, "num_prompts_per_step": 2, "num_generations_per_prompt": 4}
    config["grpo"]["val_at_end"] = False
    for row in train(lab, python, tiny_model, config):
        assert 0 < row["train/reward/my-reward"] <= 0.25 and 1 < row["train/turns"] <= 3
        assert row["train/reward"] == pytest.approx(row["train/reward/my-reward"] + row["train/reward/environment"])


@pytest.mark.slow
def test_install_lock_and_remove(tp, lab, python, experiment):
    lock = experiment("rewards: [brief]").folder / "plugins.lock.json"
    assert tp("plugin", "new", "brief", "--kind", "reward").code == 0
    assert python.tp("plugin", "install", "brief", "--exp", "x").code == 0  # the folder, not a package in the index
    (pin,) = json.loads(lock.read_text())["plugins"]
    assert (pin["name"], pin["version"]) == ("brief", "0.1.0") and re.fullmatch("sha256:[0-9a-f]{64}", pin["digest"])

    python.ok("-m", "pip", "wheel", "--no-deps", "./brief")
    assert python.tp("plugin", "install", next(lab.root.glob("brief-*.whl")), "--exp", "x").code == 0
    assert python.tp("plugin", "install", "--editable", "brief", "--exp", "x").code == 0
    assert json.loads(lock.read_text())["plugins"] == [pin]
    (lab.root / "brief/tp_brief/reward.py").write_text("")
    assert "its installed code has changed" in python.tp("validate", "x").err

    assert python.tp("plugin", "remove", "brief", "--exp", "x").code == 0 and not lock.exists()
    assert "unknown reward brief" in python.tp("validate", "x").err


@pytest.mark.slow
def test_what_is_no_plugin_or_would_replace_torch_is_not_locked(tp, lab, python, experiment, monkeypatch):
    lock = experiment().folder / "plugins.lock.json"
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    tp("plugin", "new", "greedy", "--kind", "reward")
    project = lab.root / "greedy/pyproject.toml"
    project.write_text(project.read_text().replace("dependencies = [", 'dependencies = ["torch<2", '))
    for spec, complaint in (("greedy", f"=={version('torch')}"), ("pytest", "is no plugin")):
        code, _, err = python.tp("plugin", "install", spec, "--exp", "x")
        assert code == 2 and complaint in err and not lock.exists()
