"""Which layer wins."""

import pytest
import yaml

EXAMPLE = """
defaults:
  - ../../configs/base/grpo_math_1B.yaml
  - ../../configs/models/qwen3.5-9b.yaml
policy:
  optimizer:
    kwargs:
      lr: 2.0e-6
"""
TP = "policy.megatron_cfg.tensor_model_parallel_size"


@pytest.mark.parametrize(
    "rest",
    [
        "grpo:\n  num_generations_per_prompt: 8\nloss_fn:\n  reference_policy_kl_penalty: 0.01\n",
        "grpo: {num_generations: 8, kl_coef: 0.01}\n",
        "grpo: {num_generations: 8, num_generations_per_prompt: 8, kl_coef: 1e-2}\nloss_fn:\n",
    ],
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_example_validates_silently(tp, experiment, rest, by_hand):
    made = experiment(EXAMPLE + rest)
    if by_hand:
        (made.folder / "recipe.lock.json").unlink()
    assert tp("validate", "x") == tp("validate", "x", "--profile", "h200:8") == (0, "", "")
    config = yaml.safe_load(tp("config", "x").out)
    assert (config["grpo"]["num_generations_per_prompt"], config["loss_fn"]["reference_policy_kl_penalty"]) == (8, 0.01)
    assert config["policy"]["model_name"] == "Qwen/Qwen3.5-9B"
    assert not {"num_generations", "kl_coef"} & config["grpo"].keys()


def test_another_name_overrides_a_lower_layer(tp, experiment):
    experiment("grpo: {num_generations_per_prompt: 8}")
    config = tp("config", "x", "--json", "-s", "grpo.num_generations=4", "--set", "grpo.kl_coef=1e-3").json()
    assert (config["grpo"]["num_generations_per_prompt"], config["loss_fn"]["reference_policy_kl_penalty"]) == (4, 1e-3)


def test_two_names_must_agree_in_a_layer(tp, experiment):
    experiment("grpo:\n  kl_coef: 0.1\nloss_fn:\n  reference_policy_kl_penalty: 0.2")
    code, _, err = tp("validate", "x", "-s", "grpo.num_generations=4", "-s", "grpo.num_generations_per_prompt=8")
    assert code == 2
    assert "config.yaml:2: grpo.kl_coef is 0.1, but its other name loss_fn.reference_policy_kl_penalty is 0.2" in err
    assert "--set: grpo.num_generations is 4, but its other name grpo.num_generations_per_prompt is 8" in err
    assert "--model and policy.model_name" in tp("validate", "x", "--model", "a/b", "-s", "policy.model_name=a/c").err


def test_defaults_are_relative_recursive_and_ordered(tp, lab, experiment):
    (lab.root / "configs/team").mkdir()
    (lab.root / "configs/team/a.yaml").write_text(
        "defaults: [../base/grpo_math_1B.yaml]\ngrpo: {seed: 1, val_period: 1, max_num_steps: 1}"
    )
    (lab.root / "configs/b.yaml").write_text("grpo: {seed: 2, val_period: 2}")
    experiment("grpo: {seed: 3}\ndefaults: [../../configs/team/a.yaml, ../../configs/b.yaml]")
    grpo = tp("config", "x", "--json").json()["grpo"]
    assert (grpo["seed"], grpo["val_period"], grpo["max_num_steps"]) == (3, 2, 1)


def test_a_cycle_shows_its_path(tp, lab, experiment):
    (lab.root / "configs/a.yaml").write_text("defaults: b.yaml")
    (lab.root / "configs/b.yaml").write_text("\ndefaults: a.yaml")
    experiment("defaults: ../../configs/a.yaml")
    code, _, err = tp("validate", "x")
    assert code == 2
    assert "configs/b.yaml:2: defaults form a cycle: configs/a.yaml -> configs/b.yaml -> configs/a.yaml" in err


@pytest.mark.parametrize(
    ("entry", "message"),
    [("../../configs/models/qwen3-8B.yaml", "did you mean qwen3-8b.yaml?"), ("{a: b}", "defaults takes paths")],
)
def test_a_wrong_defaults_entry(tp, experiment, entry, message):
    experiment(f"defaults:\n  - {entry}")
    code, _, err = tp("validate", "x")
    assert code == 2
    assert "config.yaml:2:" in err and message in err


def test_defaults_that_multiply_are_refused(tp, lab, experiment):
    for n in range(30):
        (lab.root / f"configs/{n}.yaml").write_text(f"defaults: [{n - 1}.yaml, {n - 1}.yaml]" if n else "")
    experiment("defaults: ../../configs/29.yaml")
    assert "more than 200 files" in tp("validate", "x").err


def test_override_replaces_a_mapping(tp, lab, experiment):
    (lab.root / "configs/a.yaml").write_text("policy: {generation: {top_k: 5, vllm_cfg: {enforce_eager: true}}}")
    experiment("""
        defaults: [../../configs/base/grpo_math_1B.yaml, ../../configs/a.yaml]
        policy:
          generation: {_override_: true, temperature: 1.0, top_p: 0.95}
        checkpointing: {_override_: true}
    """)
    config = tp("config", "x", "--json").json()
    generation = config["policy"]["generation"]
    assert (generation["top_p"], generation["top_k"], generation["vllm_cfg"]["enforce_eager"]) == (0.95, None, False)
    assert config["checkpointing"]["metric_name"] == "val/loss"  # the schema's, not the template's
    assert config["policy"]["optimizer"]["kwargs"]["lr"] == 2e-6
    assert "_override_" not in str(config)
    assert "must be true or false" in tp("validate", "x", "-s", "policy._override_=maybe").err


def test_the_four_layers_and_their_explanation(tp, lab, experiment):
    experiment("checkpointing:\n  metric_name: file\npolicy: {megatron_cfg: {tensor_model_parallel_size: 2}}")
    (lab.root / "profiles/site.yaml").write_text("inherits: h200\nconfig:\n  checkpointing: {metric_name: profile}\n")
    flags = ("--profile", "site:8", "-s", "checkpointing.metric_name=first", "-s", "checkpointing.metric_name=set")
    rows = {row["key"]: row for row in tp("config", "x", "--explain", "--json", *flags).json()}
    metric = rows["checkpointing.metric_name"]
    assert (metric["value"], metric["source"]) == ("set", "--set")
    assert [old["value"] for old in metric["overrode"]] == ["profile", "file", "val/accuracy"]
    assert (rows[TP]["value"], rows[TP]["source"]) == (2, "experiments/x/config.yaml:3")
    assert rows["grpo.seed"]["source"] == "default"
    assert (
        "# --set, overrode profile from profiles/site.yaml:3, overrode file from experiments/x/config.yaml:2"
        in tp("config", "x", "--explain", *flags).out
    )


def test_explain_sees_through_a_replaced_mapping(tp, experiment):
    experiment("policy: {optimizer: {_override_: true}}")
    [row] = [r for r in tp("config", "x", "--explain", "--json").json() if r["key"] == "policy.optimizer.kwargs.lr"]
    assert (row["source"], [old["value"] for old in row["overrode"]]) == ("default", [2e-6])


def test_counts_come_from_the_profile_alone(tp, experiment):
    experiment("cluster: {num_nodes: 5}")
    result = tp("config", "x", "--json", "--profile", "h200:16", "-s", "cluster.gpus_per_node=1")
    assert (result.json()["cluster"]["num_nodes"], result.json()["cluster"]["gpus_per_node"]) == (2, 8)
    assert "config.yaml:1: warning: cluster.num_nodes is overwritten by the profile's 2" in result.err
    assert "--set: warning: cluster.gpus_per_node" in result.err


def test_one_profile_serves_every_method(tp, lab, experiment):
    experiment("policy: {megatron_cfg: {tensor_model_parallel_size: 2}}", method="sft")
    profile = lab.root / "profiles/site.yaml"
    profile.write_text(
        "inherits: h200\nconfig:\n  policy:\n    megatron_cfg: {tensor_model_parallel_size: 1}\n"
        "    generation: {vllm_cfg: {gpu_memory_utilization: 0.8}}\n"
    )
    policy = tp("config", "x", "--json", "--profile", "site").json()["policy"]
    assert policy["megatron_cfg"]["tensor_model_parallel_size"] == 1
    profile.write_text(profile.read_text().replace("utilization", "use"))
    assert "profiles/site.yaml:5: unknown key" in tp("validate", "x", "--profile", "site").err


def test_the_legacy_cluster_file_names_the_default_profile(tp, experiment):
    (experiment().folder / "cluster").write_bytes(b"\xef\xbb\xbf# where it runs\r\nh200:16\r\n")
    assert tp("config", "x", "--json").json()["cluster"]["num_nodes"] == 2
    assert tp("config", "x", "--json", "--profile", "h100:8").json()["cluster"]["num_nodes"] == 1


def test_a_wrong_default_profile_is_reported_at_its_file(tp, experiment):
    (experiment().folder / "cluster").write_text("h2000:8\n")
    code, _, err = tp("validate", "x")
    assert code == 2 and err.startswith("experiments/x/cluster: unknown profile h2000")
    assert tp("validate", "x", "--profile", "h200:8").code == 0


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("project=a: b # c=d, [e]", "a: b # c=d, [e]"),
        ("project=[draft]", "[draft]"),
        ("project='null'", "null"),
        ("project=null", None),
        ("policy.optimizer.kwargs.betas=[0.9, 9.5e-1]", [0.9, 0.95]),
        ("policy.tokenizer.chat_template_kwargs={enable_thinking: no}", {"enable_thinking": False}),
        ("policy.tokenizer.chat_template_kwargs.enable_thinking=false", False),
        ("data.default.prompt_template={} Think.", "{} Think."),
        ("cluster.env_vars.NCCL_IB_DISABLE=1", "1"),
        ("rewards.0.weight=2", 2.0),
    ],
)
def test_set_takes_values_by_their_declared_type(tp, experiment, setting, value):
    experiment()
    found = tp("config", "x", "--json", "-s", setting).json()
    for part in setting.partition("=")[0].split("."):
        found = found[int(part) if part.isdigit() else part]
    assert (found, type(found)) == (value, type(value))


def test_paths_on_the_command_line_start_where_it_is_typed(tp, lab, experiment, monkeypatch):
    experiment("data: {train: [{dataset_name: a/b}, {dataset_name: a/c}]}")
    (file := lab.root / "common/my rows.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')
    monkeypatch.chdir(file.parent)
    flags = ("--train-data", file.name, "-s", f"data.validation.data_path={file.name}", "--model", "org/model")
    assert tp("validate", "x", *flags, "--json").json()["warnings"] == []
    config = tp("config", "x", "--json", *flags).json()
    assert config["data"]["train"]["data_path"] == config["data"]["validation"]["data_path"] == str(file)
    assert config["policy"]["model_name"] == "org/model"


def test_the_printed_config_is_a_config(tp, experiment):
    made = experiment("project: '010'")
    printed = tp("config", "x").out
    made.config_file.write_text(printed)
    code, again, err = tp("config", "x")
    assert (code, yaml.safe_load(again), err) == (0, yaml.safe_load(printed), "")
