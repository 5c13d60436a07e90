"""Making and browsing a lab."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tp.config.keys import declared
from tp.extend.registry import components, find_recipe
from tp.lab import catalogue
from tp.lab.catalogue import reference_page

REPOSITORY = Path(__file__).parents[2]
METHODS = ("grpo", "sft", "dpo")


def test_init_adds_only_what_is_missing(tp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "`tp init`" in tp("ls").err
    assert tp("init", "my lab").code == 0
    base, fragment = tmp_path / "my lab/configs/base/sft.yaml", tmp_path / "my lab/configs/models/qwen3-8b.yaml"
    base.write_text("mine")
    fragment.unlink()
    assert "1 files added" in tp("init", "my lab").out
    assert base.read_text() == "mine" and fragment.is_file()
    assert tp("init", base).code == 2


def test_commands_work_from_any_folder(tp, lab, monkeypatch):
    monkeypatch.chdir(lab.root / "configs/models")
    assert tp("new", "a", "--method", "grpo").code == 0
    assert tp("validate", "a") == tp("validate", "../../experiments/a/config.yaml") == (0, "", "")
    monkeypatch.chdir(lab.root / "experiments/a")
    assert tp("validate", ".") == (0, "", "")
    assert "did you mean a?" in tp("validate", "aa").err


def test_runs_can_move(lab, monkeypatch):
    assert lab.runs == lab.root / "runs"
    monkeypatch.setenv("TP_RUNS_DIR", "/scratch/runs")
    assert lab.runs == Path("/scratch/runs")


@pytest.mark.parametrize("method", METHODS)
def test_a_new_experiment(tp, lab, method):
    assert tp("new", "a", "--method", f"nemo-rl/{method}").code == 0
    folder, recipe = lab.root / "experiments/a", find_recipe(method)
    assert sorted(file.name for file in folder.iterdir()) == ["README.md", "config.yaml", "recipe.lock.json"]
    text = (folder / "config.yaml").read_text()
    value, low, high = re.search(r"^#\s+policy.optimizer.kwargs.lr\s+(\S+)\s+(\S+) to (\S+)", text, re.M).groups()
    assert float(value) == tp("config", "a", "--json").json()["policy"]["optimizer"]["kwargs"]["lr"]
    assert 1e-7 < float(low) <= float(value) <= float(high) < 1e-4
    assert list(yaml.safe_load(text)) == ["defaults"]
    assert json.loads((folder / "recipe.lock.json").read_text()) == {
        "format": 1,
        "recipe": f"tp/{method}",
        "version": recipe.version,
        "framework_version": recipe.framework_versions[0],
        "builds_on": {"tp/data": "1.1"},
    }
    named = set(re.findall(r"`(\w+\.[\w.]+)`", (folder / "README.md").read_text()))
    assert named and named <= declared(recipe.load_schema()).keys()


def test_usual_ranges_are_of_keys_on_the_cheat_sheet():
    for recipe in components("recipes").values():
        assert set(recipe.usual) <= {key["key"] for key in catalogue.keys(recipe) if key["often"]}, recipe.name


@pytest.mark.parametrize("method", ["ppo", "distillation", "rm"])
def test_a_lab_that_is_older_than_a_method_gets_its_base_config(tp, lab, method):
    for file in lab.root.glob(f"configs/base/{method}*.yaml"):
        file.unlink()
    assert tp("new", "x", "--method", method).code == 0
    assert tp("validate", "x", "--profile", "h200:8") == (0, "", "")


@pytest.mark.parametrize("method", METHODS)
def test_every_shipped_config_validates(tp, lab, experiment, method):
    bases = {"grpo": "grpo_math_1B", "sft": "sft", "dpo": "dpo"}
    bases |= {"ppo": "ppo_math_1B", "distillation": "distillation_math", "rm": "rm"}
    assert {file.stem for file in lab.root.glob("configs/base/*.yaml")} == set(bases.values())
    made = experiment(method=method)
    for fragment in [None, *lab.root.glob("configs/models/*.yaml")]:
        defaults = [f"../../configs/base/{bases[method]}.yaml", *([str(fragment)] if fragment else [])]
        made.config_file.write_text(f"defaults: {defaults}")
        assert tp("validate", "x", "--profile", "h200:64") == (0, "", ""), fragment


def test_the_repositorys_experiments_validate(tp, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    for row in tp("ls", "--json").json():
        code, _, err = tp("validate", row["name"])
        assert code == 0, err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "--method ID"),
        (["a", "--method", "gpro"], "did you mean tp/grpo?"),
        (["a", "--method", "grpo", "--framework-version", "99"], "has no framework version 99; choose from"),
        (["a", "--from", "absent"], "no experiment absent"),
        (["a", "--import", "absent.yaml"], "no such file"),
        (["a", "--from", "x", "--import", "b.yaml"], "keep one"),
        (["x", "--method", "sft"], "already exists"),
        (["x", "--from", "x"], "already exists"),
        *(
            ([name, "--method", "grpo"], "can't name an experiment")
            for name in ("../a", "a b", "", ".a", "a\n", "a" * 300)
        ),
    ],
)
def test_new_refuses_and_writes_nothing(tp, lab, experiment, arguments, message):
    experiment()
    before = {path: path.is_file() and path.read_bytes() for path in lab.root.rglob("*")}
    code, _, err = tp("new", *arguments)
    assert code == 2 and message in err
    assert before == {path: path.is_file() and path.read_bytes() for path in lab.root.rglob("*")}


def test_a_fork_keeps_config_lock_and_files(tp, lab, experiment):
    parent = experiment("data: {default: {system_prompt_file: system.txt}}  # mine")
    (parent.folder / "system.txt").write_text("Be brief.")
    (parent.folder / ".env").write_text("A=1")
    code, _, err = tp("new", "b", "--from", "x", "--method", "sft")
    assert code == 0 and "--method is ignored" in err
    fork = lab.experiment("b").folder
    for name in ("config.yaml", "recipe.lock.json", "system.txt"):
        assert (fork / name).read_bytes() == (parent.folder / name).read_bytes()
    assert not (fork / ".env").exists()
    assert "Forked from x" in (fork / "README.md").read_text()
    assert tp("validate", "b") == (0, "", "")


@pytest.mark.parametrize(
    ("change", "command"),
    [
        ({"version": "0.9"}, "tp lock x"),
        ({"framework_version": "0.0"}, "tp lock x"),
        ({"recipe": "gone/grpo"}, "tp lock x --method ID"),
        ({"recipe": 3}, "tp lock x --method ID"),
        ({"format": 2}, "tp lock x --method ID"),
    ],
)
def test_an_incompatible_lock_names_the_command_that_updates_it(tp, experiment, change, command):
    lock = experiment().folder / "recipe.lock.json"
    lock.write_text(json.dumps(json.loads(lock.read_text()) | change))
    code, _, err = tp("submit", "x", "--profile", "h200:8", "--dry-run")
    assert code == 2 and f"`{command}`" in err
    assert tp(*command.replace("ID", "grpo").split()[1:]).code == 0
    assert tp("validate", "x") == (0, "", "")


def test_another_minor_version_is_compatible(tp, experiment):
    lock = experiment().folder / "recipe.lock.json"
    lock.write_text(json.dumps(json.loads(lock.read_text()) | {"version": "1.99"}))
    assert tp("validate", "x") == (0, "", "")


def test_ls_goes_on_past_a_broken_experiment(tp, experiment):
    assert "tp new" in tp("ls").out
    experiment("\t: [", name="a")
    experiment(name="b", method="sft")
    broken, fine = tp("ls", "--json").json()
    assert "config.yaml:1" in broken["problem"]
    assert fine == {"name": "b", "method": "tp/sft", "model": "Qwen/Qwen2.5-1.5B-Instruct", "problem": None}
    assert re.search(r"^b +tp/sft +Qwen", tp("ls").out, re.MULTILINE)


def test_the_catalogue(tp):
    recipe = find_recipe("grpo")
    [line] = [line for line in tp("methods").out.splitlines() if line.startswith("tp/grpo")]
    assert all(word in line for word in ("nemo-rl/grpo", recipe.runs_on, *recipe.framework_versions))
    assert "grpo.num_generations_per_prompt  (int; default 16; ≥ 2)" in tp("methods", "nemo-rl/grpo").out
    keys = {key["key"]: key for key in tp("methods", "grpo", "--json").json()["keys"]}
    assert keys["checkpointing.metric_name"]["default"] == "val/accuracy"
    assert keys["policy.model_name"]["required"] and "rewards.N.weight" in keys
    assert all(key["description"] for key in keys.values())


def test_the_key_reference_is_current():
    page = (REPOSITORY / "docs/keys.md").read_text(encoding="utf-8")
    assert page == reference_page(), "run: python -m tp.lab.catalogue > docs/keys.md"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("tp vali", "validate"),
        ("tp validate m", "mine"),
        ("tp new a --method gr", "grpo"),
        ("tp validate mine --profile h2", "h200"),
        ("tp validate mine -s grpo.kl", "grpo.kl_coef="),
        ("tp validate absent -s grpo.kl", ""),
    ],
)
def test_completion(tp, experiment, monkeypatch, typed, offered):
    experiment(name="mine")
    monkeypatch.setenv("_TP_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    monkeypatch.setattr(sys.modules["__main__"], "__package__", None)  # click names the program after this
    code, out, err = tp()
    assert (code, out.strip().removeprefix("plain,"), err) == (0, offered, "")


@pytest.mark.slow
def test_bash_completes_for_both_names(experiment):
    experiment(name="mine")
    script = (
        'eval "$(tp completion bash)"; COMP_WORDS=(sf validate m); COMP_CWORD=2; _sf_completion sf; echo $COMPREPLY'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout == "mine\n", done.stderr
