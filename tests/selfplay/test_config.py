"""Self-play's config on the login node."""

import json
import re
from pathlib import Path

import pytest

from tests.lab.test_manual import blocks
from tp.lab.resolve import resolve
from tp.methods.reinforce.opponents import EndpointConfig

ROOT = Path(__file__).parents[2]


@pytest.fixture
def made(experiment, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    made = experiment(method="reinforce")
    (adapter := made.folder / "adapter").mkdir()
    (adapter / "adapter_model.safetensors").touch()
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 64, "lora_alpha": 8, "target_modules": ["q_proj"]}))
    return made


@pytest.mark.field
def test_unstables_config_validates_unchanged_and_reaches_the_engines(tp, made, field_data):
    made.config_file.write_bytes((field_data / "reinforce.yaml").read_bytes())
    code, _, err = tp("validate", "x", "--profile", "h200:8")
    assert code == 0 and re.fullmatch(r".*:29: warning: .* OPENROUTER_API_KEY is not set here.*\n", err)
    policy = resolve(made).config.policy
    generation, lora = policy.generation, policy.lora_cfg
    assert (policy.optimizer.kwargs.lr, policy.max_grad_norm, policy.max_total_sequence_length) == (1e-6, 0.2, 8192)
    assert (policy.megatron_cfg.scheduler.lr_warmup_iters, policy.megatron_cfg.activation_checkpointing) == (20, False)
    assert (lora.enabled, lora.dim, lora.alpha, len(lora.target_modules)) == (True, 32, 32, 7)
    assert (generation.temperature, generation.val_temperature, generation.top_k, generation.top_p) == (
        0.7,
        0.7,
        50,
        0.95,
    )
    assert (generation.max_new_tokens, policy.sequence_packing.train_mb_tokens) == (4096, 8192)
    assert generation.vllm_cfg.engine_options() == {"max_loras": 8, "max_num_seqs": 100, "max_lora_rank": 32}

    changed = resolve(made, None, ["--model=Qwen/Qwen3-0.6B", "training_iterations=100"])  # the anchors stay behind
    assert (changed.config.policy.model_name, changed.config.loop.max_num_steps) == ("Qwen/Qwen3-0.6B", 100)
    assert sum("gives way to" in line for line in changed.warnings) == 2


@pytest.mark.parametrize(
    ("settings", "code", "said"),
    [
        ("replay_buffer.max_buffer_size=100", 2, "100 turns can never fill a batch of 384"),
        ("learner.num_gpus=4", 2, "768 turns can never fill a batch of 1536"),
        ("learner.num_gpus=9", 2, "learner.num_gpus: is more than the profile's 8"),
        ("learner.model_name=other/model", 2, "set model_name at the top alone"),
        ("model_name=./absent", 2, " model_name: "),
        ("policy.optimizer.kwargs.lr=1e-5", 2, "unknown key policy.optimizer.kwargs.lr"),
        ("policy.megatron_cfg.tensor_model_parallel_size=3", 2, "policy.megatron_cfg.tensor_model_parallel_size: TP 3"),
        ("model_sampler.type=miror", 2, "did you mean mirror?"),
        ("model_sampler.type=step_buffer", 2, "unknown model sampler step_buffer"),
        ("model_sampler.type=fixed", 2, "model_sampler.opponents"),
        ("model_sampler.type=asynchronous model_sampler.k=0", 2, "model_sampler.k: is out of range"),
        ("replay_buffer.reward_transformations.step.format_reward.rewad=1", 2, "did you mean reward?"),
        ("env_sampler.train.0.id=ConnectFor-v0-train", 2, "did you mean ConnectFour-v0-train?"),
        ("env_sampler.train.0.num_players=3", 2, "cannot be played by 3; choose from 2"),
        ("env_sampler.train.0.num_actors=3", 2, "is more than the game's 2 seats"),
        ("env_sampler.train.0.prompt_template=qwen3-z", 2, "did you mean qwen3-zs?"),
        ("env_sampler.eval.0.fixed_opponent=runs/absent", 2, "has no adapter_model.safetensors"),
        ("env_sampler.eval.0.fixed_opponent=adapter", 2, "its rank is 64; raise vllm_config.lora_config.lora_rank"),
        ("checkpoint.policy.path=adapter", 2, "its adapter has rank 64, alpha 8"),
        ("checkpoint.iteration=2000", 2, "2000 are done already"),
        ("opponent_endpoint.base_url=http://me:word@127.0.0.1/v1", 2, "must hold no password"),
        ("learner.use_trainer_cache=true", 0, "has no meaning on Megatron"),
        ("checkpoint.wandb_id=abc", 0, "has no effect until logger.wandb_enabled is true"),
        ("model_sampler.type=win_rate env_sampler.train.0.num_actors=2", 0, "has no seat to fill"),
        ("action_sampler.type=majority_voting evaluation_every_iterations=0", 0, "is used only in evaluation"),
        ("learner.micro_batch_size=1 policy.sequence_packing.train_mb_tokens=9000", 0, "gives way to policy.seq"),
    ],
)
def test_what_is_wrong_or_has_no_effect_is_said(tp, made, settings, code, said):
    result = tp("validate", "x", "--profile", "h200:8", *(f"--set={one}" for one in settings.split()))
    assert result.code == code and said in result.err


def test_an_opponent_that_adapts_experts_is_refused(tp, made):
    adapter = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj"]}
    (made.folder / "adapter/adapter_config.json").write_text(json.dumps(adapter))
    arguments = ["validate", "x", "--set=env_sampler.eval.0.fixed_opponent=adapter"]
    assert tp(*arguments).code == 0
    refused = tp(*arguments, "--model=Qwen/Qwen3-30B-A3B")
    assert refused.code == 2
    assert "it adapts up_proj, and with experts tp plays only adapters of the attention" in refused.err


def test_a_value_that_only_the_node_knows_does_not_stop_the_plan(tp, made):
    result = tp("plan", "x", "--profile", "h200:8", "-s", "learner.learning_rate=${oc.env:RATE}")
    assert result.code == 0 and "Qwen/Qwen3-1.7B-Base" in result.out


def test_the_runs_name_and_wandb_id_reach_the_logger(made):
    wandb = resolve(made, None, ["run=second", "checkpoint.wandb_id=abc"]).config.logger.wandb
    assert (wandb.name, wandb.id) == ("second", "abc")


def test_openrouters_key_goes_to_no_other_endpoint(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "theirs")
    assert (EndpointConfig().key(), EndpointConfig(base_url="http://127.0.0.1:1/v1").key()) == ("theirs", "none")


def test_a_plugin_registers_components(made, plant):
    source = """
        from tp.selfplay import BaseStepTransformation, SelfPlayComponent

        class Discount(BaseStepTransformation):
            def __init__(self, gamma: float):
                self.gamma = gamma

            def transform(self, turn):
                return turn.reward * self.gamma**turn.turns_left

        @tp.hookimpl
        def tp_selfplay():
            return [SelfPlayComponent(name="discount", kind="step", factory="planted_more:Discount")]
    """
    plant("more", source)
    resolved = resolve(made, None, ["replay_buffer.reward_transformations.step.discount.gamma=0.5"])
    stage = resolved.config.replay_buffer.reward_transformations.step
    assert [*stage] == ["format_reward", "invalid_move_penalty", "discount"]
    assert stage["discount"].build(resolved.context).gamma == 0.5


def test_the_manuals_examples(tp, made, lab):
    (lab.root / "common/opponents.py").write_text(*blocks("selfplay.md", "python"))
    first, *more = blocks("selfplay.md", "yaml")
    (made.folder / "first.yaml").write_text(first)
    for text in ("", *more):
        made.config_file.write_text(f"defaults: first.yaml\n{text}")
        assert tp("validate", "x", "--profile", "h200:8") == (0, "", "")


@pytest.mark.parametrize("name", ["selfplay", "selfplay-sft"])
def test_the_example_validates(tp, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    assert tp("validate", name, "--profile", "local") == (0, "", "")
