"""A plugin that is broken, or clashes, is named and harms only its own users."""

import subprocess
import sys

import pytest

from tp.extend import registry

REWARD = """
@tp.hookimpl
def tp_rewards():
    return [tp.Reward(name={name!r}, function="builtins:len", options={options!r})]
"""
RECIPE = """
@tp.hookimpl
def tp_recipes():
    return [tp.Recipe(name={name!r}, aliases={aliases!r}, summary="", schema={schema!r}, run="builtins:print")]
"""


def reward(name, options=None):
    return REWARD.format(name=name, options=options)


def recipe(name, schema="tp:Section", aliases=()):
    return RECIPE.format(name=name, schema=schema, aliases=aliases)


def problems(tp):
    return {one["name"]: one["problems"] for one in tp("plugin", "ls", "--json").json() if one["problems"]}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def broken(:", "SyntaxError"),
        ("print('hello'); raise SystemExit(3)", "SystemExit"),
        ("raise OSError('two\\nlines \\x1b[2J')", "two lines \\x1b[2J"),
        (reward("mine").replace("tp_rewards", "tp_reward"), "unknown hook tp_reward; did you mean tp_rewards?"),
        (reward("mine").replace("@tp.hookimpl", ""), "implements no hook"),
        (reward("mine").replace("rewards()", "rewards(config)"), "config"),
        (reward("mine").replace("return", "return 1 / 0 +"), "tp_rewards failed: ZeroDivisionError"),
        (reward("mine").replace("[", "").replace("]", ""), "must return a list[Reward]"),
        (recipe("a/b").replace("tp_recipes", "tp_rewards"), "must return a list[Reward]"),
    ],
)
def test_a_broken_plugin_is_named_and_breaks_only_its_users(tp, experiment, plant, text, complaint):
    plant("bad", text)
    plant("good", reward("fine"))
    assert list(problems(tp)) == ["bad"] and complaint in problems(tp)["bad"][0]
    assert complaint in tp("plugin", "ls").out and "bad" in tp("methods", "--json").err
    assert tp("validate", experiment("rewards: [fine, math]", name="other").name).code == 0
    code, _, err = tp("validate", experiment("rewards: [mine]").name)
    assert code == 2 and "the plugin bad is broken" in err and complaint in err and err.count("\n") == 1


def test_a_name_of_two_plugins_is_used_by_neither(tp, experiment, plant):
    plant("one", reward("same") + recipe("one/x", aliases=("both/x",)))
    plant("two", reward("same") + recipe("two/x", aliases=("both/x",)))
    assert list(problems(tp)) == ["one", "two"]
    for refused in (tp("validate", experiment("rewards: [same]").name), tp("new", "y", "--method", "both/x")):
        assert refused.code == 2 and "by one and by two" in refused.err
    assert tp("new", "y", "--method", "one/x").code == tp("validate", "y").code == 0


def test_no_plugin_takes_over_a_name_of_tps(tp, experiment, plant):
    plant("rival", reward("math") + recipe("tp/grpo", aliases=("sft",)))
    assert list(problems(tp)) == ["rival"] and len(problems(tp)["rival"]) == 2
    assert registry.components("rewards")["math"].function.startswith("tp.")
    assert [registry.find_recipe(name).run[:3] for name in ("grpo", "sft")] == ["tp.", "tp."]
    code, _, err = tp("validate", experiment("rewards: [math]").name)
    assert code == 0 and err.count("by rival and by tp-slurm; that of tp-slurm is used") == 2


def test_a_schema_that_fails_to_import_breaks_only_its_method(tp, lab, experiment, plant):
    plant("lazy", recipe("lazy/x", schema="no_such_module:Config") + reward("mine", "no_such_module:Options"))
    for refused in (tp("new", "y", "--method", "lazy/x"), tp("validate", experiment("rewards: [mine]").name)):
        assert refused.code == 2 and "the plugin lazy" in refused.err and "no_such_module" in refused.err
    assert not (lab.root / "experiments/y").exists()
    (lab.root / "profiles/p.yaml").write_text("inherits: cpu\nconfig: {sft: {seed: 1}, nowhere: 1}\n")
    code, _, err = tp("validate", experiment(name="other").name, "--profile", "p")
    assert code == 2 and "nowhere" in err and "lazy" not in err


def test_a_plugins_options_are_validated_like_any_key(tp, experiment, plant):
    options = "class Options(tp.Section):\n    share: float = tp.setting(0.5, 'A share.', le=1)\n"
    plant("typed", options + reward("mine", "planted_typed:Options"))
    assert tp("validate", experiment("rewards: [{name: mine, options: {share: 2e-5}}]").name).code == 0
    assert "share" in tp("validate", "x", "-s", "rewards.0.options.share=2").err
    assert "did you mean" in tp("validate", "x", "-s", "rewards.0.options.shar=1").err


@pytest.mark.parametrize(("method", "name"), [("trl/kto", "tp-trl"), ("verl/grpo", "tp-verl")])
def test_a_shipped_method_that_is_not_installed_gives_the_command(tp, lab, plant, monkeypatch, method, name):
    every = registry.entry_points(group="tp")
    monkeypatch.setattr(registry, "entry_points", lambda group: [one for one in every if one.name != name])
    registry.forget()
    code, _, err = tp("new", "x", "--method", method)
    assert code == 2 and "pip install" in err and f"plugins/{name}`" in err


@pytest.mark.slow
def test_listing_and_reading_every_schema_imports_no_framework():
    program = """
import sys
from tp.extend import registry
assert not any(map(registry.faults, registry.plugins()))
assert {"trl/kto", "verl/grpo", "simpo/simpo"} <= registry.components("recipes").keys()
[recipe.load_schema() for recipe in registry.components("recipes").values()]
print({"torch", "transformers", "trl", "ray", "datasets"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
