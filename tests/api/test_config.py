"""What `tp.train` does before any job starts."""

import dataclasses
import functools
import json
import pathlib
import subprocess
import sys
import threading

import pytest

import tp as api
from tp.api.code import Code
from tp.api.config import recipe_of, write_experiment
from tp.config.schema import Context
from tp.envs.config import EnvironmentConfig
from tp.extend.registry import components, find_recipe
from tp.lab.resolve import resolve
from tp.rewards.config import RewardConfig
from tp.selfplay import BaseBuffer, BaseModelSampler, BaseStepTransformation


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TP_RUNS_DIR", raising=False)


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo", "reinforce"])
def test_the_dict_means_what_a_new_experiment_does(lab, experiment, method):
    config = api.get_algorithm_config(method)
    written = resolve(write_experiment(lab, "dict", recipe_of(config), config))
    usual = resolve(experiment(method=method))
    assert (written.stored, len(written.warnings)) == (usual.stored, len(usual.warnings))


def test_each_methods_dict_leads_back_to_it():
    for name in components("recipes"):
        assert recipe_of(json.loads(json.dumps(api.get_algorithm_config(name)))).name == name


def holding(value):
    return lambda completion: value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grpo": {"sead": 1}}, "config: unknown key grpo.sead; did you mean grpo.seed?"),
        ({"grpo": {"seed": -1}}, "config: grpo.seed is out of range"),
        ({"grpo": {"seed": {1}}}, "config: grpo.seed is of type set"),
        ({"data": {"train": {"data_path": pathlib.Path("none.jsonl")}}}, "config: data.train.data_path"),
        ({"rewards": [holding(threading.Lock())]}, "config: rewards.0 cannot be sent to the job"),
        ({"rewards": [holding("sk-" + "a" * 48)]}, "config: rewards.0 holds what looks like a secret"),
        ({"rewards": [{"name": holding(1), "options": {"x": 1}}]}, "config: rewards.0.options.x: unknown key"),
        ({"checkpointing": {"enabled": False}}, "config: checkpointing.enabled is false"),
        ({"defaults": ["a.yaml"]}, "config: defaults is for files"),
        ({"method": "gpro"}, "unknown method gpro"),
    ],
)
def test_a_mistake_names_its_key_and_leaves_nothing(tmp_path, changes, message):
    with pytest.raises(api.InputError) as refusal:
        api.train(api.get_algorithm_config("grpo") | changes)
    assert str(refusal.value).startswith(message)
    assert list(tmp_path.iterdir()) == []


def test_a_dict_that_fits_several_methods_must_name_one():
    with pytest.raises(api.InputError, match="which method"):
        api.train({"policy": {}})
    assert recipe_of({"policy": {}, "dpo": {}}) is find_recipe("dpo")


def test_options_are_checked_against_a_pickled_class(tmp_path):
    @dataclasses.dataclass
    class Guess:
        limit: int

        def reset(self, task): ...

        def step(self, action): ...

    def complaints(thing, **options):
        config = EnvironmentConfig(name=Code(tmp_path).reference(thing, ""), options=options)
        return [finding.message for finding in config.check(Context(tmp_path, tmp_path))]

    assert complaints(Guess, limit=3) == []
    assert complaints(Guess, limit="many") == ['must be a whole number, not "many"']
    assert "needs a method reset" in complaints(type("Empty", (), {}))[0]


def test_code_brings_what_it_needs_of_the_scripts_neighbours(tmp_path, monkeypatch):
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/tp_neighbour.py").write_text("def scaled(completions, factor): return factor * completions")
    monkeypatch.syspath_prepend(tmp_path / "beside")
    code, scaled = Code(tmp_path), __import__("tp_neighbour").scaled
    names = [code.reference(functools.partial(scaled, factor=factor), "") for factor in (2, 3)]
    rewards = [RewardConfig(name=name).load(Context(tmp_path, tmp_path))[0] for name in names]
    assert [(reward.name, reward.group) for reward in rewards] == [("scaled", True), ("scaled_2", True)]
    program = "import sys; from tp.extend.loading import load; print([load(path)(5) for path in sys.argv[1:]])"
    assert subprocess.check_output([sys.executable, "-c", program, *(r.function for r in rewards)]) == b"[10, 15]\n"


def test_self_plays_components_are_checked_before_the_job():
    class Bonus(BaseStepTransformation):
        def __init__(self, size: float): ...

        def transform(self, turn): ...

    config = api.get_algorithm_config("reinforce")
    config["model_sampler"]["type"] = type("Mine", (BaseModelSampler,), {})
    config["env_sampler"]["type"] = Bonus
    config["replay_buffer"]["type"] = type("Lazy", (BaseBuffer,), {})
    config["replay_buffer"]["reward_transformations"]["step"][Bonus] = {"size": "big"}
    with pytest.raises(api.InputError) as refusal:
        api.train(config)
    assert [line for line in str(refusal.value).splitlines() if "warning" not in line] == [
        "config: env_sampler.type: Bonus must be a subclass of tp.selfplay.BaseEnvSampler",
        "config: replay_buffer.type: Lazy needs the method add of BaseBuffer",
        'config: replay_buffer.reward_transformations.step.Bonus.size: must be a number, not "big"',
    ]
