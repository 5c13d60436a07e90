"""Self-play through real vLLM and Megatron."""

import json
import os
import signal
import time
from contextlib import suppress
from pkgutil import resolve_name

import pytest

from tests.fixtures.models import load_model, save_model
from tests.support.games import run_selfplay, selfplay_config
from tests.support.jobs import make_job, merged, saved_responses
from tests.support.pool import run_with_pool
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples

pytestmark = pytest.mark.slow


def test_a_tiny_model_learns_a_tiny_game(ranks, tiny_model, tmp_path):
    changes = {"training_iterations": 8, "evaluation_runs_per_env": 100, "vllm_config": {"top_k": None, "top_p": 1}}
    learner = {"local_batch_size": 48, "max_generation_len": 1, "epochs": 1}
    config = selfplay_config(tmp_path, tiny_model, learner=learner, **changes)
    logged = ranks(1, run_selfplay, tmp_path / "run", config)[0]
    first, last = logged[0], logged[8]
    assert last["val/reward"] - first["val/reward"] > first["val/reward_ci95"] + last["val/reward_ci95"]
    assert last["val/rating"] > last["val/rating/random"]
    for step in range(1, 9):
        assert logged[step]["train/logprob_gap"] < 1e-4 and logged[step]["train/batch_turns"] == 48
    assert sorted(path.name for path in (tmp_path / "run/outputs/default").iterdir()) == ["iteration-8", "ratings.json"]


def _killed(folder, config):
    def kill(step, metrics, progress):
        if step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    resolve_name("tp.methods.reinforce.loop:run")(make_job("reinforce", folder, config, listeners=[kill]))


def test_a_killed_run_resumes_exactly_and_another_run_continues_it(ranks, tiny_model, tmp_path):
    def outcome(name):
        rows = [row for row in read_metrics(tmp_path / name) if row["step"] > 2]
        last = tmp_path / name / "checkpoints/step_4"
        names = ("selfplay.json", "buffer-0.jsonl", "adapter/adapter_model.safetensors")
        files = [(last / name).read_bytes() for name in names]
        return [{key: value for key, value in row.items() if "perf/" not in key} for row in rows], files

    config = selfplay_config(
        tmp_path,
        tiny_model,
        {"options": {"rounds": 2, "fresh": False, "delay": 0.01}},
        training_iterations=4,
        model_sampler={"type": "asynchronous", "k": 2, "opponent_temperature": 0.5},
        learner={"lora_cfg": {"lora_dropout": 0.1}, "lr_scheduler_type": "linear"},
        checkpointing={"save_period": 2, "in_background": False},
    )
    ranks(1, run_selfplay, tmp_path / "unbroken", config)
    with pytest.raises(FileNotFoundError):  # it leaves no result
        ranks(1, _killed, tmp_path / "killed", config)
    assert not (tmp_path / "killed/outputs/default/iteration-1").exists()  # pruned since the checkpoint
    ranks(1, run_selfplay, tmp_path / "killed", config)
    start = {"policy": {"path": "unbroken/checkpoints/step_2"}}
    ranks(1, run_selfplay, tmp_path / "continued", config | {"checkpoint": start})
    assert outcome("killed") == outcome("unbroken") == outcome("continued")

    saved = json.loads((tmp_path / "unbroken/checkpoints/step_2/selfplay.json").read_bytes())
    assert sum(saved["buffer_parts"]) and len(saved["states"]["final.role_advantage RoleAdvantage"]) == 2
    assert len({one["mu"] for one in saved["ladder"]["rated"]}) > 1


def _warned(folder, config, step, engine_steps, pool):
    """That many engine steps after the trainer has taken that step."""
    from tp.errors import Interrupted
    from tp.inference import sampler
    from tp.inference.batch import ContinuousBatch
    from tp.runs.job import Job

    real, taken = ContinuousBatch.step, []
    sampler._SECONDS_BETWEEN_LOOKS = 0
    warning = folder.with_name("warning")
    warning.unlink(missing_ok=True)

    def counted(batch):
        taken.extend([None] * (folder / f"outputs/default/iteration-{step}").exists())
        if len(taken) == engine_steps:
            warning.touch()
        time.sleep(0.05 * warning.exists())
        return real(batch)

    ContinuousBatch.step = counted
    Job.stop_requested = lambda self: warning.exists()
    with suppress(Interrupted):
        run_with_pool(1, "reinforce", folder, config) if pool else run_selfplay(folder, config)


def _noting_resumed_replies(folder, config):
    """The tokens with which replies come to vLLM."""
    from tp.inference.batch import ContinuousBatch

    real, begun = ContinuousBatch.change, []

    def noted(batch, update):
        begun.extend(list(one.begun.ids) for one in update.adds.values() if one.begun.ids)
        real(batch, update)

    ContinuousBatch.change = noted
    run_selfplay(folder, config)
    return begun


def _long_games(folder, model, **changes):
    game = {"options": {"rounds": 2, "fresh": False}, "invalid_move_loses": False}
    learner = {"max_generation_len": 12, "local_batch_size": 12}  # the first round has two games of 48 engine steps
    base = {"training_iterations": 2, "evaluation_every_iterations": 0, "learner": learner}
    return selfplay_config(folder, model, game, **merged(base | {"collection_workers": 2}, changes))


@pytest.mark.parametrize(
    ("step", "engine_steps"), [(1, 16), (0, 64)], ids=["into the step's checkpoint", "in a second round of games"]
)
def test_a_warning_saves_the_games_in_flight(ranks, tiny_model, tmp_path, step, engine_steps):
    def outcome(name):
        rows = read_metrics(tmp_path / name)
        return {(row["step"], key): value for row in rows for key, value in row.items() if key.startswith("train/")}

    config = _long_games(tmp_path, tiny_model, checkpointing={"save_period": 1})
    ranks(1, run_selfplay, tmp_path / "unbroken", config)
    ranks(1, _warned, run := tmp_path / "warned", config, step, engine_steps, False)
    assert Checkpoints(run).latest().step == step
    saved = saved_responses(run)
    assert {one.paused for one in saved if one.ids} == {True, False}
    [begun] = ranks(1, _noting_resumed_replies, run, config)
    assert sorted(begun) == sorted(list(one.ids) for one in saved if one.paused and one.ids)
    assert outcome("warned") == pytest.approx(outcome("unbroken"), abs=1e-5)


def test_a_pools_games_are_saved_too_and_go_on_on_other_ranks(ranks, tiny_model, tmp_path):
    config = _long_games(tmp_path, tiny_model, learner={"num_gpus": 1})
    ranks(2, _warned, run := tmp_path / "run", config, 1, 3, True)
    paused = [list(one.ids) for one in saved_responses(run) if one.paused and one.ids]
    assert paused
    begun = ranks(2, _noting_resumed_replies, run, merged(config, {"learner": {"num_gpus": None}}))
    assert sorted(ids for theirs in begun for ids in theirs) == sorted(paused)


def test_with_a_rollout_pool_the_next_games_are_played_while_it_trains(ranks, tiny_model, tmp_path):
    changes = {"training_iterations": 3, "evaluation_every_iterations": 1, "learner": {"num_gpus": 1}}
    config = selfplay_config(tmp_path, tiny_model, model_sampler={"type": "asynchronous", "k": 1}, **changes)
    logged = ranks(2, run_with_pool, 1, "reinforce", tmp_path / "run", config)[0]
    assert logged[1]["train/logprob_gap"] < 1e-4 and logged[1]["train/staleness"] == 0
    assert all(logged[step]["train/staleness"] >= 1 and logged[step]["val/games"] == 4 for step in (2, 3))
    players = {split: read_samples(tmp_path / "run", 3)[at]["players"] for split, at in (("train", 0), ("val", -1))}
    assert "iteration-1 (learner)" in players["train"] and "iteration-3 (learner)" in players["val"]


def _adapter(model, folder, rank, seed):
    """A peft folder with weights that matter, and the model under it."""
    import peft
    import torch

    torch.manual_seed(seed)
    settings = peft.LoraConfig(r=rank, lora_alpha=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(load_model(model), settings)).save_pretrained(folder)
    return adapted


def _mixed_batch_then_a_run(folder, config, adapters):
    from tp.inference.request import Request
    from tp.methods.reinforce import loop

    trainings = []
    start = loop.Training
    loop.Training = lambda *arguments: trainings.append(start(*arguments)) or trainings[0]
    logged = run_selfplay(folder, config)
    requests = [Request(list(range(5, 45)), seed=1, max_tokens=2, adapter=adapter) for adapter in adapters]
    return logged, trainings[0].sampler.generate(requests)


def test_peft_adapters_as_the_start_and_as_opponents_with_delays_at_tp2(ranks, tiny_model, tmp_path):
    import torch

    models = {"base": load_model(tiny_model)}
    for name, rank in (("start", 4), ("rival", 16)):
        models[tmp_path / name] = _adapter(tiny_model, tmp_path / name, rank, seed=rank)
    engines = {
        "megatron_cfg": {"tensor_model_parallel_size": 2},
        "generation": {"vllm_cfg": {"tensor_parallel_size": 2}},
    }
    config = selfplay_config(
        tmp_path,
        tiny_model,
        {"options": {"rounds": 2, "delay": 0.05}},
        training_iterations=7,
        checkpoint={"policy": {"uid": "mine", "path": "start"}, "iteration": 5},
        model_sampler={"type": "fixed", "opponents": ["base", "rival", "random"]},
        action_sampler={"type": "majority_voting", "k": 3},
        learner={"learning_rate": 0, "lora_cfg": {"target_modules": ["q_proj", "up_proj"]}},
        vllm_config={"lora_config": {"lora_rank": 16}},
        environment={"reproducible": False},
        policy=engines,
        logging_dir=str(tmp_path / "scratch"),
        run="named",
    )
    # With a learning rate of 0 the policy stays the adapter that it started from. Three adapters share two slots.
    models["policy"] = models[tmp_path / "start"]
    logged, responses = ranks(2, _mixed_batch_then_a_run, tmp_path / "run", config, [*models])[0]
    assert [*logged] == [5, 6, 7] and (tmp_path / "scratch/named/run/iteration-7").is_dir()
    assert all(logged[step]["train/logprob_gap"] < 1e-4 < logged[step]["train/grad_norm"] for step in (6, 7))
    assert {f"train/rating/{name}" for name in ("base", "rival", "random")} < {*logged[7]}
    assert read_samples(tmp_path / "run", 5)[0]["players"] == "mine (learner), random"
    for model, response in zip(models.values(), responses, strict=True):
        ids = torch.tensor([[*range(5, 45), *response.ids]])
        logprobs = (model(ids).logits[0, 39:-1] / 0.7).log_softmax(-1).gather(1, ids[0, 40:, None])
        assert response.logprobs == pytest.approx(logprobs[:, 0].tolist(), abs=1e-4)
    assert len({round(response.logprobs[0], 3) for response in responses}) == 3


@pytest.mark.field
def test_unstables_config_plays_connect_four(ranks, field_data, endpoint, experiment, tmp_path, monkeypatch):
    from tp.lab.resolve import resolve

    monkeypatch.setenv("OPPONENT_KEY", "k3y-of-the-opponent")
    endpoint.says = r"\boxed{0}"
    made = experiment(method="unstable/reinforce")
    made.config_file.write_bytes((field_data / "reinforce.yaml").read_bytes())
    model = save_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=2048)
    sizes = "training_iterations=2 evaluation_runs_per_env=2 learner.local_batch_size=4 vllm_config.max_tokens=4"
    overrides = [*sizes.split(), "vllm_config.max_model_len=2048", f"--model={model}"]
    overrides += [f"opponent_endpoint.base_url={endpoint.url}", "opponent_endpoint.api_key_env=OPPONENT_KEY"]
    config = resolve(made, None, overrides).stored
    logged = ranks(1, run_selfplay, tmp_path / "run", config)[0]
    for step in (1, 2):
        metrics = {name.removeprefix("train/ConnectFour-v0-train/"): value for name, value in logged[step].items()}
        assert metrics["format_failures"] == metrics["invalid_moves"] == metrics["game_length"] == 1
        assert metrics["seat_0/loss_rate"] == metrics["seat_1/win_rate"] == 1 and metrics["train/grad_norm"] > 0
    assert logged[2]["val/SimpleTak-v0-train/loss_rate"] == 1 and logged[2]["val/game_length"] == 1.5
    assert [(key, request["model"]) for _, key, request in endpoint.requests] == 2 * [
        ("Bearer k3y-of-the-opponent", "google/gemini-2.5-flash-lite")
    ]
    assert not any(b"k3y-of" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
