"""``${...}`` on the login node, and on the node that runs the job."""

import json
import subprocess
import sys

import pytest

from tp.cluster.profiles import find_profile
from tp.config.interpolation import References
from tp.errors import InputError
from tp.lab.resolve import resolve, resolve_on_node
from tp.lab.snapshot import take

ROW = '{"question": "1 + 1?", "answer": "2"}\n'


@pytest.fixture
def on_node(tmp_path):
    def run(experiment, *overrides, profile=None):
        inputs = resolve(experiment, profile and find_profile(profile, experiment.lab.root), overrides).inputs
        if not (snapshot := tmp_path / "snapshot").exists():
            take(experiment, snapshot)
        return resolve_on_node(snapshot, json.loads(json.dumps(inputs)))

    return run


@pytest.mark.parametrize("reference", ["${oc.env:SIZE}", "${oc.env:SIZE,4}", "${grpo.seed}", "${mul:3,${grpo.seed}}"])
@pytest.mark.parametrize("key", ["num_prompts_per_step", "num_generations_per_prompt"])
def test_a_reference_is_stored_as_text_and_skips_numeric_checks(tp, experiment, monkeypatch, reference, key):
    monkeypatch.setenv("SIZE", "not looked at")
    experiment(f"grpo:\n  {key}: {reference}\npolicy: {{train_global_batch_size: 1000}}")
    assert tp("validate", "x") == (0, "", "")
    assert tp("config", "x", "--json").json()["grpo"][key] == reference


def test_other_checks_still_run(tp, experiment):
    experiment("policy:\n  train_global_batch_size: 100\n  optimizer:\n    kwargs:\n      lr: ${oc.env:LR}")
    assert "not divisible" in tp("validate", "x").err


def test_the_node_resolves_in_memory(experiment, on_node, monkeypatch, tmp_path):
    monkeypatch.setenv("LR", "3.5e-5")
    monkeypatch.setenv("WHO", "0123")
    made = experiment("""
        project: ${oc.env:WHO}-${grpo.seed}-${oc.env:UNSET_NAME,none}
        grpo:
          val_period: ${.seed}
          max_num_steps: ${div:${add:${grpo.seed}, 8}, ${max:1, 2}}
          num_prompts_per_step: ${cluster.gpus_per_node}
        policy:
          optimizer: {kwargs: {lr: "${oc.env:LR}"}}
          tokenizer:
            name: ${policy.model_name}
    """)
    resolved = on_node(made, "--model=org/other", profile="h200:4")
    config = resolved.config
    assert (config.project, config.policy.optimizer.kwargs.lr) == ("0123-42-none", 3.5e-5)
    assert (config.grpo.val_period, config.grpo.max_num_steps, config.grpo.num_prompts_per_step) == (42, 25, 4)
    assert config.policy.tokenizer.name == "org/other"
    written = [file.read_text() for file in (tmp_path / "snapshot").rglob("*") if file.is_file()]
    assert "3.5e-" not in str([resolved.stored, resolved.inputs, written])


@pytest.mark.parametrize(("value", "message"), [("5", "is out of range"), ("hunter2", "a number"), (None, "not set")])
def test_the_node_checks_values_without_showing_them(experiment, on_node, monkeypatch, value, message):
    monkeypatch.setenv("LR", value) if value else monkeypatch.delenv("LR", raising=False)
    with pytest.raises(InputError, match=f"config.yaml:1: policy.optimizer.kwargs.lr.*{message}") as caught:
        on_node(experiment("policy: {optimizer: {kwargs: {lr: '${oc.env:LR}'}}}"))
    assert "hunter2" not in str(caught.value)


def test_planning_follows_references_to_keys(experiment):
    made = experiment("policy:\n  generation:\n    max_new_tokens: ${policy.max_total_sequence_length}")
    assert resolve(made).config.policy.generation.max_new_tokens == 1024


@pytest.mark.parametrize("text", ["Simplify ${x^2}$ and ${x}$: {}", "${HOME:-/tmp}/{}", "${HOME} ${ ${} {}"])
def test_anything_else_is_left_alone(tp, experiment, on_node, text):
    made = experiment(f"data:\n  default:\n    prompt_template: '{text}'")
    assert tp("validate", "x") == (0, "", "")
    assert tp("validate", "x", "-s", "data.train.data_path=${HOME:-/tmp}/absent.jsonl") == (0, "", "")
    assert on_node(made).config.data.default.prompt_template == text


@pytest.mark.parametrize("name", ["GSM8K_DATA_DIR", "ALPACA_DATA_DIR", "QA_RL_DATA_DIR"])
@pytest.mark.parametrize("form", ["${oc.env:NAME}", "${NAME}"])
def test_the_three_data_folders(tp, lab, experiment, on_node, monkeypatch, tmp_path, name, form):
    made = experiment(f"data:\n  train:\n    data_path: {form.replace('NAME', name)}/train.jsonl")
    code, _, err = tp("validate", "x")
    assert code == 0 and f"config.yaml:3: warning: data.train.data_path: {name} is not set" in err
    (lab.root / "profiles/site.yaml").write_text(f"inherits: h200\nenv:\n  {name}: {tmp_path}\n")
    code, _, err = tp("validate", "x", "--profile", "site")
    assert code == 2 and str(tmp_path / "train.jsonl") in err
    (tmp_path / "train.jsonl").write_text(ROW)
    assert tp("validate", "x", "--profile", "site") == (0, "", "")
    monkeypatch.setenv(name, str(tmp_path))
    assert tp("validate", "x") == (0, "", "")
    assert on_node(made).config.data.train.data_path == str(tmp_path / "train.jsonl")


def test_references_that_can_never_work(tp, experiment):
    experiment("grpo:\n  seed: ${grpo.val_period}")
    code, _, err = tp("validate", "x", "-s", "grpo.val_period=${grpo.seed}")
    assert code == 2 and "grpo.seed -> grpo.val_period -> grpo.seed" in err
    code, _, err = tp("validate", "x", "-s", "grpo.seed=${grpo.sed}")
    assert code == 0 and "warning" in err and "names no key" in err


def test_references_that_multiply_are_refused(tp, experiment):
    lines = ["    K0: xxxxxxxxxx"] + [f"    K{n}: " + f"${{.K{n - 1}}}" * 10 for n in range(1, 12)]
    experiment("cluster:\n  env_vars:\n" + "\n".join(lines))
    code, _, err = tp("validate", "x")
    assert code == 2 and "more than 1 MB" in err


def test_the_profile_reaches_the_node_as_it_was(lab, experiment, on_node):
    made = experiment("""
        policy:
          generation: {top_k: 5}
          megatron_cfg: {env_vars: {NCCL_DEBUG: INFO, NCCL_ALGO: Ring}}
    """)
    (lab.root / "profiles/site.yaml").write_text(
        "inherits: h200\nenv: {NCCL_ALGO: Tree}\n"
        "config: {project: 010, policy: {generation: {_override_: true, top_p: 5e-1}}}\n"
    )
    login = resolve(made, find_profile("site:16", lab.root))
    assert (login.env["NCCL_DEBUG"], login.env["NCCL_ALGO"]) == ("INFO", "Tree")
    node = on_node(made, profile="site:16")
    assert (node.stored, node.config, node.context.devices) == (login.stored, login.config, 16)
    assert (node.project, node.config.policy.generation.top_k) == ("010", None)


@pytest.mark.parametrize(
    ("text", "resolved"),
    [
        (r"\${seed} and ${x^2}$\\", r"\42 and ${x^2}$\\"),
        (r"${quoted} ${l[1]}", r"it's \${nothing}\ 42"),
        ("${oc.env:SET,${oc.env:UNSET}}", "${seed}"),
        (r"${oc.env:UNSET,it's ${seed}\}", "it's 42\\"),
        (r"${oc.env:UNSET,In \boxed{} please}", r"In \boxed{} please"),
        ("${oc.env:UNSET,010}", "010"),
        ("${oc.env:UNSET,${l}}", [1, 42]),
        ("${max:a,b} ${oc.decode:1}", "${max:a,b} ${oc.decode:1}"),
    ],
)
def test_omegaconfs_own_syntax_does_not_reach_into_text(text, resolved):
    data = {"seed": 42, "quoted": "it's \\${nothing}\\", "l": [1, "${seed}"], "text": text}
    assert References(data, {"SET": "${seed}"}).value(("text",)) == resolved


def test_omegaconf_is_imported_only_for_a_config_with_references(experiment):
    program = "import sys; from tp.cli.main import cli; cli(['validate', 'x'], standalone_mode=False)"
    command = [sys.executable, "-c", f"{program}; print('omegaconf' in sys.modules)"]
    made = experiment("grpo: {val_period: 2}")
    assert subprocess.check_output(command) == b"False\n"
    made.config_file.write_text(made.config_file.read_text().replace("val_period: 2", "val_period: '${grpo.seed}'"))
    assert subprocess.check_output(command) == b"True\n"


def test_a_sources_file_is_checked_while_its_seed_is_not_known(tp, experiment):
    experiment("data: {train: {data_path: absent.jsonl, seed: '${oc.env:SEED}'}}")
    code, _, err = tp("validate", "x")
    assert code == 2 and "absent.jsonl" in err


def test_a_sources_rows_are_checked_while_its_seed_is_not_known(tp, experiment):
    made = experiment("data: {train: {data_path: rows.jsonl, seed: '${oc.env:SEED}'}}")
    (made.folder / "rows.jsonl").write_text('{"question": "1 + 1?"\n' + ROW)
    code, _, err = tp("validate", "x")
    assert code == 2 and "rows.jsonl:1" in err
