"""`tp export` and `tp eval` on a run of SFT, and what they and `tp serve` refuse."""

import json
import os
import socket
from itertools import combinations
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean

import pytest

from tests.fixtures.models import load_model, save_model
from tests.support.episodes import write_environments
from tests.support.jobs import SUMS, run_method, write_rows
from tests.support.parity import token_logprobs
from tp.config.schema import Context
from tp.results.settings import settings
from tp.results.tasks import Evaluation
from tp.rewards.pass_rates import pass_at, summary, wilson
from tp.runs.job import Job
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import Run
from tp.trainer.batch import Sample


def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample():
    samples = [1, 1, 0, 0, 0, 0]
    for k in range(1, 7):
        assert pass_at(k, 2, 6) == pytest.approx(fmean(map(any, combinations(samples, k))))
    assert [name for name in summary([2], 6) if "_" not in name] == ["accuracy", "pass@2", "pass@4", "pass@6"]


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for correct, count in ((0, 10), (81, 263), (5, 5)):
        interval = binomtest(correct, count).proportion_ci(method="wilson")
        assert wilson([1] * correct + [0] * (count - correct))[1:] == pytest.approx(tuple(interval), abs=1e-6)


def run_task(folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    job = Job(config=None, context=Context(folder, folder), dir=folder, rank=rank, local_rank=rank, world_size=size)
    resolve_name(Run(folder).record.entry)(job)


@pytest.fixture
def queued(tp, monkeypatch):
    """Gives a command all but the job's start, so that the test's own ranks, which start faster, can do the work."""
    monkeypatch.setattr("tp.launch.dispatch.Dispatch.queue", lambda *_, **__: None)
    return lambda *arguments: Path(tp(*arguments, "--json").json()["dir"])


@pytest.mark.parametrize("command", ["eval", "serve"])
def test_a_model_has_no_changes_to_accept(tp, lab, command):
    result = tp(command, "org/model", "--profile", "local", "--accept-changes")
    assert result.code == 2
    assert "is a model and not a run, so it has no pinned inputs; drop --accept-changes" in result.err


@pytest.fixture
def adapter_run(lab, experiment, queued, ranks, tiny_model):
    rows = write_rows(lab.root / "sums.jsonl", [row | {"answer": "7"} for row in SUMS])
    policy = {"model_name": str(tiny_model), "max_total_sequence_length": 40, "train_global_batch_size": 4}
    policy |= {"lora_cfg": {"enabled": True}, "optimizer": {"kwargs": {"lr": 3e-3}}}
    config = {"policy": policy, "data": {"train": rows, "holdout": 0.33}, "sft": {"max_num_epochs": 8}}
    experiment(method="sft").config_file.write_text(json.dumps(config))
    folder = queued("submit", "x", "--profile", "local")
    ranks(1, run_method, "sft", folder, config)
    return folder


@pytest.mark.slow
def test_an_adapter_is_exported_and_scored_beside_its_base(adapter_run, queued, ranks, tp, lab):
    assert tp("export", "x", "--to", "out/adapter", "--step", "10").code == 0
    assert tp("export", "x", "--to", "out/merged", "--merge", "--json").json()["step"] == 16
    assert {"adapter_config.json", "README.md", "chat_template.jinja"} <= set(os.listdir("out/adapter"))
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= set(os.listdir("out/merged"))
    for arguments, message in [
        (["export", "x", "--to", "out"], "is not an empty folder"),
        (["export", "x", "--to", "new", "--step", "3"], "choose from 10, 16, best, latest"),
        (["export", "x", "--to", "new", "--time", "5m"], "add --profile"),
        (["eval", "x", "--profile", "local", "--reward", "mth"], "did you mean math?"),
        (["eval", "x", "--profile", "local", "--data", "absent.jsonl"], "absent.jsonl"),
        (["eval", "x", "--profile", "local", "-k", "4", "--temperature", "0"], "all 4 samples are the same"),
        (["eval", "out/merged", "--profile", "local"], "--data FILE"),
        (["eval", "out/merged", "--profile", "local", "--data", "sums.jsonl", "--base"], "this is a model"),
        (["serve", "x", "--profile", "h200:16"], "use --profile h200:8"),
        (["serve", "nothing", "--profile", "local"], "there is no run nothing"),
        (["submit", "x", "--profile", "local", "--then", "eval"], "chains Slurm jobs"),
    ]:
        result = tp(*arguments)
        assert (result.code, message in result.err) == (2, True), result.err

    options = ["--reward", "exact_match", "-k", "4", "--temperature", "0.2", "--max-new-tokens", "4", "--base"]
    ranks(2, run_task, evaluation := queued("eval", "x", "--profile", "local:2", *options))
    last = read_metrics(adapter_run)[-1]
    assert (last["step"], last["eval/prompts"], last["eval/pass@4"], last["eval/base/pass@4"]) == (16, 4, 1, 0)
    assert [sample["split"] for sample in read_samples(evaluation, 16)] == ["eval/base"] * 16 + ["eval"] * 16


@pytest.mark.slow
def test_a_base_model_stops_at_the_end_token_that_it_has_learned(lab, experiment, queued, ranks, tp):
    from transformers import AutoTokenizer
    from vllm.sampling_params import SamplingParams
    from vllm.transformers_utils.config import try_get_generation_config

    base = save_model(lab.root / "base", "qwen2", eos_token_id=0, num_hidden_layers=2)
    AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>").save_pretrained(base)
    rows = write_rows(lab.root / "sums.jsonl", [row | {"answer": "7"} for row in SUMS])
    policy = {"model_name": str(base), "train_global_batch_size": 12, "optimizer": {"kwargs": {"lr": 3e-3}}}
    config = {"policy": policy, "data": {"train": rows}, "sft": {"max_num_epochs": 20}}
    experiment(method="sft").config_file.write_text(json.dumps(config))
    ranks(1, run_method, "sft", queued("submit", "x", "--profile", "local"), config)
    assert tp("export", "x", "--to", "out").code == 0

    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer.eos_token == "<|im_end|>"
    in_vllm = SamplingParams()
    in_vllm.update_from_generation_config(try_get_generation_config("out", False).to_dict(), tokenizer.eos_token_id)
    assert in_vllm.all_stop_token_ids == {0, 2}
    Path("out/generation_config.json").unlink()  # as for a program that reads only config.json
    asked = [{"role": "user", "content": "1+1?"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    reply = load_model("out").generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "7<|im_end|>"


@pytest.mark.slow
def test_a_run_cannot_start_from_one_of_another_model(adapter_run, tp, tiny_models):
    code, _, err = tp("submit", "x", "--profile", "local", "--init-from", "x", "--model", tiny_models("llama"))
    assert code == 2 and "which has other tensors; name that model" in err


@pytest.mark.slow
def test_serving_on_a_port_in_use_says_so(tp, lab, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as other:
        code, _, err = tp("serve", tiny_model, "--profile", "local", "--port", port := other.getsockname()[1])
    assert code and f"cannot listen on 127.0.0.1:{port}: Address already in use; choose another --port" in err


@pytest.mark.slow
def test_lm_eval_scores_a_run_as_transformers_does(adapter_run, queued, ranks, tp, lab, tiny_model, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(lab.root / "cache"))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(lab.root / "sums.jsonl")}},
    }
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "answer"}
    Path("sums.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    ranks(1, run_task, queued("eval", "x", "--profile", "local", "--tasks", "sums.yaml", "--limit", "3", "--base"))
    assert tp("export", "x", "--to", "merged", "--merge").code == 0
    samples = [AutoTokenizer.from_pretrained(tiny_model).encode(row["question"] + "7") for row in SUMS[:3]]
    for name, folder in (("eval", lab.root / "merged"), ("eval/base", tiny_model)):
        logprobs = [token_logprobs(load_model(folder), Sample(ids, [False] * 4 + [True])) for ids in samples]
        expected = (-sum(logprobs) / 3).exp().item()
        assert read_metrics(adapter_run)[-1][f"{name}/sums/perplexity"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_model_is_scored_on_whole_episodes(lab, queued, ranks, tiny_model):
    flags = ["--environment", f"{write_environments(lab.root)}:Echo", "-s", "environment.options={turns: 2, flaky: 7}"]
    flags += ["--limit", "5", "-k", "4", "--max-new-tokens", "4"]
    ranks(2, run_task, folder := queued("eval", tiny_model, "--profile", "local:2", *flags))
    metrics, samples = read_metrics(folder)[-1], read_samples(folder, 0)
    played = [sample for sample in samples if not sample["error"]]
    assert len(samples) == 20 > len(played) and len({json.dumps(sample["prompt"]) for sample in samples}) == 5
    assert all([turn["role"] for turn in one["completion"]] == ["assistant", "user", "assistant"] for one in played)
    assert 0 < metrics["eval/accuracy"] == pytest.approx(sum(sample["reward"] >= 1 for sample in played) / 20)
    assert (metrics["eval/turns"], metrics["eval/episode_errors"]) == (2, pytest.approx(1 - len(played) / 20))


@pytest.mark.slow
def test_what_an_evaluation_keeps_of_the_run(lab, experiment, queued, tp, tiny_model):
    echo, rows = f"{write_environments(lab.root)}:Echo", write_rows(lab.root / "sums.jsonl", SUMS)
    shared = {"policy": {"model_name": str(tiny_model)}, "grpo": {"max_num_steps": 1}}
    configs = {
        "sums": {"data": {"train": rows, "validation": rows}, "rewards": ["exact_match"]},
        "game": {"environment": {"name": echo, "max_turns": 5}, "rewards": []},
    }
    runs = {}
    for name, config in configs.items():
        experiment(name=name).config_file.write_text(json.dumps(shared | config))
        runs[name] = queued("submit", name, "--profile", "local")

    def kept(name, *overrides):
        task = Evaluation(subject={"run": str(runs[name])}, lab=str(lab.root), overrides=overrides)
        config, _ = settings(task, 1, on_node=False)
        return config.environment.max_turns, bool(config.data), [reward.name for reward in config.rewards]

    assert kept("game") == kept("game", f"--environment={echo}") == (5, False, [])
    assert kept("sums", "--environment=calculator") == (64, True, ["exact_match"])
    assert kept("sums", f"--environment={echo}") == (64, False, [])
    assert kept("game", "--environment=calculator", f"--data={Path('sums.jsonl').resolve()}") == (64, True, ["math"])
    code, _, err = tp("eval", tiny_model, "--profile", "local", "--environment", "calculator")
    assert code == 2 and "takes its tasks from a data set" in err
