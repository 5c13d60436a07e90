"""`tp new --import`."""

from functools import reduce
from textwrap import dedent

import pytest

from tp.config.keys import value_at
from tp.config.layers import read_chain
from tp.config.node import dotted, merge
from tp.data.splits import open_data
from tp.lab.resolve import resolve

PARENT = """
grpo: {num_prompts_per_step: 8, num_generations_per_prompt: 4, seed: 3}
policy:
  model_name: org/model
  tokenizer:
    name: ${policy.model_name}
  train_micro_batch_size: 2
  max_total_sequence_length: 600
  optimizer:
    name: torch.optim.AdamW
    kwargs: {lr: 1e-5}
  dtensor_cfg: {enabled: true, tensor_parallel_size: 2}
  megatron_cfg:
    enabled: false
    tensor_model_parallel_size: 4
    optimizer: {lr: 3e-6, adam_beta2: 0.95, clip_grad: 0}
data:
  train: {dataset_name: DeepScaler}
logger: {wandb_enabled: true, mlflow_enabled: true}
cluster: {num_nodes: 2, gpus_per_node: 8}
"""


class Imported:
    def __init__(self, tp, file):
        code, self.report, self.err = tp("new", "x", "--import", file)
        assert code == 0, self.err
        self.config = tp("config", "x", "--json").json()
        self.marked = {line.split()[1] for line in self.report.splitlines() if line.startswith("! ")}

    def __getitem__(self, key):
        return value_at(self.config, key.split("."), ...)


@pytest.fixture
def imported(tp, lab, tmp_path):
    (folder := tmp_path / "checkout/examples/configs").mkdir(parents=True)
    (folder / "parent.yaml").write_text(PARENT)

    def run(text):
        (folder / "child.yaml").write_text(f"defaults: parent.yaml\n{dedent(text)}")
        return Imported(tp, folder / "child.yaml")

    return run


def test_the_chain_and_the_resolvers(imported, lab):
    result = imported("""
        grpo:
          max_num_steps: ${add:${div:${policy.max_total_sequence_length}, 4}, ${max:1, ${.seed}}}
        policy:
          sequence_packing:
            train_mb_tokens: ${mul:${policy.max_total_sequence_length},
              ${policy.train_micro_batch_size}}
    """)
    assert (result["grpo.max_num_steps"], result["policy.sequence_packing.train_mb_tokens"]) == (153, 1200)
    assert (result["policy.optimizer.kwargs.lr"], result["policy.megatron_cfg.tensor_model_parallel_size"]) == (1e-5, 2)
    assert result["policy.tokenizer.name"] is None  # so that --model changes it too
    assert result["data.train.dataset_name"] == "agentica-org/DeepScaleR-Preview-Dataset"
    assert (result.marked, result.err) == (set(), "")
    assert result["logger.wandb_enabled"] is True
    assert "--profile h200:16" in result.report
    for text in (result.report, (lab.root / "experiments/x/README.md").read_text()):
        assert all(key in text for key in ("logger.mlflow_enabled", "policy.megatron_cfg.optimizer.lr"))


def test_the_backend_in_use_gives_the_values(imported):
    result = imported("policy: {megatron_cfg: {enabled: true}, dtensor_cfg: {enabled: false}}")
    assert (result["policy.optimizer.kwargs.lr"], result["policy.megatron_cfg.tensor_model_parallel_size"]) == (3e-6, 4)
    assert (result["policy.optimizer.kwargs.betas"], result["policy.max_grad_norm"]) == ([0.9, 0.95], None)


def test_what_changes_the_result_is_marked(imported):
    result = imported("""
        grpo:
          max_rollout_turns: 5
          advantage_clip_low: 0
          advantage_clip_high: null
          adv_estimator: {name: reinforce_plus_plus}
          reward_scaling: {enabled: false, target_min: -1}
        loss_fn: {a_new_idea: 0.3}
        policy:
          precision: float16
          optimizer: {name: torch.optim.SGD}
          scheduler: {name: torch.optim.lr_scheduler.StepLR}
        data: {default: {prompt_file: absent.txt}}
        env: {puzzle: {size: 5}}
    """)
    assert result.marked == {
        *("grpo.max_rollout_turns", "grpo.advantage_clip_low", "grpo.adv_estimator.name", "loss_fn.a_new_idea"),
        *("policy.precision", "policy.optimizer.name", "policy.scheduler.name"),
        *("data.default.prompt_file", "env.puzzle.size"),
    }


@pytest.mark.parametrize(
    ("second", "decay"),
    [
        ("ConstantLR, kwargs: {factor: 1.0}", ["constant", None, 0]),
        ("LinearLR, kwargs: {start_factor: 1.0, end_factor: 0.5, total_iters: 90}", ["linear", 100, 5e-6]),
        ("CosineAnnealingLR, kwargs: {T_max: 40, eta_min: 1e-7}", ["cosine", 50, 1e-7]),
    ],
)
def test_torchs_schedulers(imported, second, decay):
    schedule = imported(f"""
        policy:
          scheduler:
            - {{name: torch.optim.lr_scheduler.LinearLR, kwargs: {{start_factor: 0.1, total_iters: 10}}}}
            - {{name: torch.optim.lr_scheduler.{second}}}
            - milestones: [10]
    """)["policy.megatron_cfg.scheduler"]
    assert (schedule["lr_warmup_iters"], schedule["lr_warmup_init"]) == (10, 1e-6)
    assert [schedule[key] for key in ("lr_decay_style", "lr_decay_iters", "min_lr")] == decay


def test_vllm_kwargs_are_carried_over_unless_tp_refuses_them(imported):
    result = imported("""
        policy:
          generation:
            vllm_kwargs:
              max_num_seqs: 64
              hf_overrides: {rope_theta: 5}
              speculative_config: null
              compilation_config: {backend: eager, use_inductor: false, pass_config: {fuse_norm_quant: false}}
    """)
    compilation = {"backend": "eager", "pass_config": {"fuse_norm_quant": False}}
    assert result["policy.generation.vllm_kwargs"] == {"max_num_seqs": 64, "compilation_config": compilation}
    assert result.marked == {"policy.generation.vllm_kwargs.hf_overrides.rope_theta"}
    assert "vllm_kwargs.compilation_config.use_inductor" in result.report


def test_lora(imported):
    result = imported("""
        policy:
          megatron_cfg:
            enabled: true
            peft: {enabled: true, dim: 16, dropout: 0.1, target_modules: ["*.linear_qkv", linear_fc2]}
    """)
    assert (result["policy.lora_cfg.enabled"], result["policy.lora_cfg.dim"]) == (True, 16)
    assert result["policy.lora_cfg.target_modules"] == ["q_proj", "k_proj", "v_proj", "down_proj"]
    assert result["policy.lora_cfg.dropout"] == 0.1 and not result.marked


def test_files_are_found_from_the_checkout(imported, tmp_path):
    (tmp_path / "checkout/examples/prompt.txt").write_text("Solve:\n{}\n")
    (rows := tmp_path / "checkout/rows.jsonl").write_text('{"q": "1 + 1?", "a": "2"}\n')
    result = imported("""
        data:
          dataset_name: ResponseDataset
          train_data_path: rows.jsonl
          val_data_path: org/held-out
          input_key: q
          output_key: a
          prompt_file: examples/prompt.txt
    """)
    assert (result["data.train.data_path"], result["data.validation.dataset_name"]) == (str(rows), "org/held-out")
    assert (result["data.default.prompt_template"], result["data.default.input_key"]) == ("Solve:\n{}\n", "q")
    assert (result.marked, result.err) == (set(), "")


def test_squads_columns_are_mapped(imported, lab):
    assert not imported("data: {train: {dataset_name: squad}}").marked
    (lab.root / "rows.jsonl").write_text('{"context": "C", "question": "Q", "answers": {"text": ["A", "B"]}}\n')
    resolved = resolve(lab.experiment("x"), overrides=["data.train.data_path=rows.jsonl"])
    [row] = open_data(resolved.config.data, resolved.context, seed=0).train
    assert ([message["content"] for message in row.prompt], row.answer) == (["C", "Q"], "A")


def test_several_data_sets(imported):
    result = imported("""
        data:
          _override_: true
          train: [{dataset_name: OpenMathInstruct-2, seed: "${grpo.seed}"}, {dataset_name: my.Rows}]
          validation: [{dataset_name: AIME2024, repeat: 16}]
    """)
    assert (result["data.train.0.split"], result["data.train.0.seed"]) == ("train_1M", 3)
    assert result.marked == {"data.train.1.dataset_name", "data.validation.0.repeat"}


def test_the_environment_and_secrets_are_not_copied(imported, lab, monkeypatch):
    monkeypatch.setenv("MODEL", "private/model")
    result = imported("""
        policy:
          model_name: ${oc.env:MODEL}
          tokenizer: {chat_template_kwargs: {enable_thinking: false}}
          dtensor_cfg: {env_vars: {HF_TOKEN: hunter2, NCCL_NVLS_ENABLE: 0}}
    """)
    assert (result["policy.model_name"], result["cluster.env_vars"]) == ("${oc.env:MODEL}", {"NCCL_NVLS_ENABLE": "0"})
    assert result["policy.tokenizer.chat_template_kwargs"] == {"enable_thinking": False}
    written = result.report + "".join(file.read_text() for file in lab.root.glob("experiments/x/*"))
    assert "hunter2" not in written and "private/model" not in written


@pytest.mark.parametrize(("text", "flags"), [("xtoken: {}", []), ("sft: {}", ["--method", "dpo"]), ("", [])])
def test_other_configs_are_refused(tp, lab, text, flags):
    (lab.root / "a.yaml").write_text(text)
    code, _, err = tp("new", "x", "--import", "a.yaml", *flags)
    assert code == 2 and "not a NeMo-RL config" in err
    assert not lab.experiments()


@pytest.mark.field
@pytest.mark.parametrize(
    ("name", "warm_up", "batch"),
    [("grpo_math_1B", 50, 512), ("grpo_math_1B_megatron", 13, 512), ("sft", 0, 32), ("dpo", 20, 128)],
)
def test_nemo_rls_own_configs(tp, lab, field_data, name, warm_up, batch):
    result = Imported(tp, file := field_data / f"nemo-rl/{name}.yaml")
    assert tp("validate", "x", "--profile", "h200:8") == (0, "", "")
    assert result["policy.megatron_cfg.scheduler.lr_warmup_iters"] == warm_up
    assert (result["policy.train_global_batch_size"], result["policy.optimizer.kwargs.lr"]) == (batch, 5e-6)
    listed = set(result.report.split())
    for key, _ in reduce(merge, (layer.node for layer in read_chain(file))).leaves():
        assert dotted(key) in listed or result[dotted(key)] is not ..., f"{dotted(key)} vanished"


def import_alone(tp, tmp_path, text):
    (file := tmp_path / "theirs.yaml").write_text(dedent(text) + "data: {train: {dataset_name: DeepScaler}}\n")
    return Imported(tp, file)


def test_gdpo(imported):
    assert imported("grpo: {adv_estimator: {name: gdpo}}")["grpo.adv_estimator.name"] == "gdpo"


def test_a_reward_model_as_the_environment(imported):
    found = imported(
        "env: {reward_model: {model_name: org/rm, batch_size: 8}}\ndata: {default: {env_name: reward_model}}"
    )
    assert [(one["name"], one["options"]) for one in found["rewards"]] == [("reward_model", {"model_name": "org/rm"})]
    assert found.marked == set()


def test_an_estimator_that_tp_lacks_is_marked(imported):
    assert "grpo.adv_estimator.name" in imported("grpo: {adv_estimator: {name: reinforce_plus_plus}}").marked


def test_distillation(tp, lab, tmp_path):
    found = import_alone(
        tp,
        tmp_path,
        """
        distillation: {num_generations_per_prompt: 1, max_rollout_turns: 1, topk_logits_k: 32}
        loss_fn: {kl_type: reverse, zero_outside_topk: true}
        checkpointing: {metric_name: "val:accuracy", higher_is_better: true}
        policy: &base
          model_name: Qwen/Qwen3-1.7B
          tokenizer: {name: "${..model_name}"}
          optimizer: {kwargs: {lr: 2e-5}}
        teacher:
          <<: *base
          model_name: Qwen/Qwen3-4B
        env: {math: {num_workers: 8}}
        """,
    )
    keys = ["teacher.model_name", "distillation.topk_logits_k", "loss_fn.kl_type", "checkpointing.metric_name"]
    assert [found[key] for key in keys] == ["Qwen/Qwen3-4B", 32, "reverse", "val/accuracy"]
    assert [reward["name"] for reward in found["rewards"]] == ["math"]
    assert found.marked == {"loss_fn.zero_outside_topk"}


@pytest.mark.parametrize(("megatron", "rate"), [(False, 2e-6), (True, 3e-6)])
def test_ppo(tp, lab, tmp_path, megatron, rate):
    found = import_alone(
        tp,
        tmp_path,
        f"""
        ppo:
          ppo_epochs: 4
          async_ppo: {{enabled: true, max_trajectory_age_steps: 2}}
          adv_estimator: {{name: gae, gae_lambda: 0.9, length_adaptive_alpha: 0.05}}
        value_loss_fn: {{scale: 0.4}}
        policy:
          model_name: Qwen/Qwen3-1.7B
          optimizer: {{kwargs: {{lr: 1e-6, eps: 1e-8, weight_decay: 0.01}}}}
        value:
          model_name: ${{policy.model_name}}
          train_micro_batch_size: 4
          optimizer: {{kwargs: {{lr: 2e-6, eps: 1e-8, weight_decay: 0.1}}}}
          megatron_cfg: {{enabled: {megatron}, optimizer: {{lr: 3e-6}}}}
        """,
    )
    keys = ["value.optimizer.kwargs.lr", "ppo.async_grpo.max_trajectory_age_steps", "ppo.adv_estimator.gae_lambda"]
    assert [found[key] for key in [*keys, "value_loss_fn.scale", "value.model_name"]] == [rate, 2, 0.9, 0.4, None]
    own_decay = set() if megatron else {"value.optimizer.kwargs.weight_decay"}
    assert found.marked == {"ppo.adv_estimator.length_adaptive_alpha"} | own_decay


def test_a_reward_model(tp, lab, tmp_path):
    found = import_alone(
        tp,
        tmp_path,
        """
        rm: {max_num_steps: -1, val_batches: -1, val_global_batch_size: 32, val_period: 16}
        checkpointing: {metric_name: val_loss}
        policy:
          model_name: Qwen/Qwen3-1.7B
          train_global_batch_size: 128
          reward_model_cfg: {enabled: true, reward_model_type: bradley_terry}
        """,
    )
    assert [found[key] for key in ("rm.max_val_samples", "rm.val_period", "policy.train_global_batch_size")] == [
        None,
        16,
        128,
    ]
    assert found.marked == set()
