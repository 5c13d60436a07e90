"""What `tp validate` catches, and how it says so."""

import subprocess
import sys
from typing import Literal

import pytest
from pydantic import Field

from tp.config.reader import load
from tp.config.schema import Section, setting
from tp.errors import InputError

BATCH = "policy.train_global_batch_size"


def test_all_errors_come_at_once(tp, experiment):
    experiment("""
        grpo:
          num_generation: 8
          seed: many
        policy:
          precision: bf16
          generation:
            top_p: 1.5
    """)
    assert tp("validate", "x", "-s", "grpo.val_period=-1") == (
        2,
        "",
        "--set: grpo.val_period is out of range at -1; use a value ≥ 0\n"
        "experiments/x/config.yaml:2: unknown key grpo.num_generation; did you mean grpo.num_generations_per_prompt?\n"
        'experiments/x/config.yaml:3: grpo.seed must be a whole number, not "many"\n'
        'experiments/x/config.yaml:5: policy.precision can\'t be "bf16"; did you mean bfloat16? '
        "choose from auto, bfloat16, float32\n"
        "experiments/x/config.yaml:7: policy.generation.top_p is out of range at 1.5; use a value > 0, ≤ 1\n",
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lr", "is not of the form key=value, as in policy.optimizer.kwargs.lr=2e-5"),
        ("a..b=1", "is not of the form key=value"),
        ("lr=1e-6", "unknown key lr; did you mean policy.optimizer.kwargs.lr?"),
        ("policy.learning_rate=1e-6", "did you mean policy.optimizer.kwargs.lr?"),
        ("grpo.temperature=1", "did you mean policy.generation.temperature?"),
        ("polcy.model_name=a/b", "did you mean policy"),
        ("checkpointing.zzz=1", "choose from enabled, save_period"),
        ("data.train.datapath=a", "unknown key data.train.datapath; did you mean data.train.data_path?"),
        ("rewards.0.wieght=2", "did you mean rewards.0.weight?"),
        ("rewards.3.weight=2", "rewards must be a list"),
        ("rewards.1.name=format", "to add one give the whole list"),
        ("grpo.seed=true", "grpo.seed must be a whole number"),
        ("grpo.seed=1.5", "grpo.seed must be a whole number"),
        ("grpo.seed=", "grpo.seed must be a whole number, not null"),
        ("grpo.seed.deeper=1", "grpo.seed must be a whole number"),
        ("grpo=3", "grpo must be a mapping"),
        ("grpo.partial_rollouts=true", "did you mean grpo.partial_rollouts.enabled?"),
        ("cluster=3", "cluster must be a mapping"),
        ("grpo.val_at_start=perhaps", "must be true or false"),
        ("policy.generation.top_k=None", "did you mean null?"),
        ("policy.max_grad_norm=nan", "must be a finite number"),
        ("policy.max_grad_norm=1e999", "must be a finite number"),
        ("policy.optimizer.kwargs.betas=[0.9]", "must be [float, float]"),
        ("policy.optimizer.kwargs.betas=[0.9, 1]", "betas.1 is out of range at 1.0"),
        ("policy.optimizer.kwargs.betas=[0.9", "--set policy.optimizer.kwargs.betas: invalid YAML"),
        ("policy.generation.stop_strings=END", "must be a list, such as [a, b]"),
        ("grpo.\x1b[2Jseed=1", r"unknown key grpo.\x1b[2Jseed"),
        ("project=\udcff", "not valid text"),
        ("rewards.0.options.api_key=abc", "looks like a secret"),
        ("cluster.env_vars.HF_TOKEN=abc", "looks like a secret"),
    ],
)
def test_a_bad_setting(tp, experiment, setting, message):
    experiment()
    code, out, err = tp("validate", "x", "--profile", "h200:8", "-s", setting)
    assert (code, out, len(err.splitlines())) == (2, "", 1), err
    assert err.startswith("--set") and message in err


def test_an_error_in_a_base_names_that_file(tp, lab, experiment):
    experiment()
    (lab.root / "configs/models/qwen2.5-1.5b.yaml").write_text("policy:\n  modelname: a/b\n")
    assert tp("validate", "x").err.startswith("configs/models/qwen2.5-1.5b.yaml:2: unknown key policy.modelname")


def test_a_dotted_key_in_a_file(tp, experiment):
    experiment("grpo.seed: 1")
    assert "a level of its own" in tp("validate", "x").err


def test_rollout_and_train_batch(tp, experiment):
    experiment("grpo: {num_prompts_per_step: 4, num_generations: 8}")
    assert tp("validate", "x", "-s", f"{BATCH}=32") == (0, "", "")
    code, _, err = tp("validate", "x", "-s", f"{BATCH}=16")
    assert code == 0 and "warning" in err and "off-policy" in err
    code, _, err = tp("validate", "x", "-s", f"{BATCH}=12")
    assert code == 2 and "not divisible by 12" in err


@pytest.mark.parametrize(
    ("method", "metric", "fix"), [("grpo", "train/loss", "false"), ("dpo", "val:accuracy", "true")]
)
def test_ranking_checkpoints_the_wrong_way_round_is_a_warning(tp, experiment, method, metric, fix):
    experiment(f"checkpointing: {{metric_name: '{metric}'}}", method=method)
    code, _, err = tp("validate", "x")
    assert code == 0 and "worst" in err and f"set it to {fix}" in err
    assert tp("validate", "x", "-s", f"checkpointing.higher_is_better={fix}") == (0, "", "")


def test_checks_run_beside_wrong_keys_but_not_on_them(tp, experiment):
    experiment("grpo: {seed: -1}\npolicy: {train_global_batch_size: 96}\nrewards: [{name: maht}]")
    err = tp("validate", "x").err
    assert all(words in err for words in ("out of range", "not divisible", "did you mean math?"))
    assert "not divisible" not in tp("validate", "x", "-s", "grpo.num_generation=3").err


def test_config_prints_what_fails_a_check(tp, experiment):
    experiment("policy: {train_global_batch_size: 96}")
    assert tp("config", "x", "--json").json()["policy"]["train_global_batch_size"] == 96
    experiment("grpo: {sed: 1}", name="y")
    assert tp("config", "y").code == 2
    assert tp("config", "y", "--json", "--no-validate").json()["grpo"]["sed"] == 1


def test_missing_model_and_data_name_their_flags(tp, experiment):
    experiment("defaults: []")
    code, _, err = tp("validate", "x", "-s", "policy.precision=float32")
    assert code == 2 and "--model" in err and "--train-data" in err and "--set" not in err
    code, _, err = tp("validate", "x", "--model", "org/model", "--train-data", "absent.jsonl")
    assert code == 2 and err.startswith("--train-data: ") and "absent.jsonl" in err


def test_a_rewards_options_get_file_and_line(tp, experiment):
    experiment("rewards:\n  - math\n  - name: format\n    options:\n      pattern: a\n      patern: b")
    code, _, err = tp("validate", "x")
    assert code == 2
    assert "config.yaml:6: " in err and "rewards.1.options.patern" in err and "pattern?" in err


class Circle(Section):
    type: Literal["circle"]
    radius: float = setting(1.0, "Its size.", gt=0)


class Label(Section):
    type: Literal["label"]
    text: str = setting("", "What it says.")


class Drawing(Section):
    main: Circle | Label = Field(discriminator="type")
    others: list[Circle | Label] = setting([], "The rest.")


def test_tagged_unions_are_typed_and_placed_by_their_member(tmp_path):
    (file := tmp_path / "a.yaml").write_text("main: {type: label, text: 010}\nothers: [{type: circle, radius: 2e0}]")
    assert load(file, Drawing).main.text == "010"
    file.write_text("main:\n  type: circle\n  radius: 0\n  radios: 1\n")
    with pytest.raises(InputError, match=r"a.yaml:3: main.radius is out of range.*\n.*a.yaml:4: .*main.radius\?$"):
        load(file, Drawing)


@pytest.mark.slow
def test_validation_needs_no_network_and_no_heavy_library(experiment):
    experiment()
    script = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(event)
sys.addaudithook(refuse)
for name in "torch transformers vllm megatron numpy pyarrow rich submitit huggingface_hub omegaconf".split():
    sys.modules[name] = None
from tp.cli.main import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "validate", "x", "--profile", "h200:8"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
