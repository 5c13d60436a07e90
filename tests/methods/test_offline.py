"""SFT and DPO, and the frame around every method: epochs, long rows, checkpoints and resuming."""

import resource
import signal
from itertools import count
from threading import current_thread, main_thread

import pytest
import torch
import torch.nn.functional as F

from tests.fixtures.models import load_model
from tests.fixtures.toy import until
from tests.support.jobs import merged, run_method, write_rows
from tests.support.parity import by_transformers, policy, token_logprobs
from tp.errors import InputError, JobError
from tp.runs.checkpoints import Checkpoints
from tp.runs.run import Run
from tp.trainer.batch import Sample
from tp.trainer.stored import Safetensors, Trained

pytestmark = pytest.mark.slow
TURNS = [[f"Say {i}", "ok " * i + "!", "And again?", f"fine {i}"][: 2 + 2 * (i % 2)] for i in range(6)]
PAIRS = [{"prompt": f"Pick {i}", "chosen": "the good " + "x" * i, "rejected": "the bad one"} for i in range(6)]
LAYOUTS = [({"tp": 2}, False), ({"pp": 2}, False), ({}, True)]


def rendered(folder, turns, last_only=False):
    """The tiny tokenizer has a token for each character, so the template can be written out here."""
    from transformers import AutoTokenizer

    encode, ids, trained = AutoTokenizer.from_pretrained(folder).encode, [], []
    for i, text in enumerate(turns):
        learned = i % 2 == 1 and (i == len(turns) - 1 or not last_only)
        for part, mark in (
            (f"<|im_start|>{('user', 'assistant')[i % 2]}\n", False),
            (f"{text}<|im_end|>", learned),
            ("\n", False),
        ):
            ids += encode(part)
            trained += [mark] * len(encode(part))
    return Sample(ids, trained)


def config_for(method, folder, model, layout=(), **changes):
    conversations = [
        {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}
        for turns in TURNS
    ]
    rows = write_rows(folder / f"{method}.jsonl", conversations if method == "sft" else PAIRS)
    config = {
        "policy": policy(model, train_global_batch_size=2, **dict(layout)),
        "data": {"train": rows, "validation": rows, "shuffle": False},
        method: {"val_at_start": True},
        "checkpointing": {"enabled": False},
    }
    return merged(config, changes)


def figures(logged):
    return [logged[step][f"train/{name}"] for step in (1, 2, 3) for name in ("loss", "grad_norm")]


@pytest.mark.parametrize(("layout", "last_only"), LAYOUTS)
def test_sft_matches_transformers(ranks, tiny_model, tmp_path, layout, last_only):
    def loss(model, samples):
        return -torch.cat([token_logprobs(model, sample) for sample in samples]).mean()

    samples = [rendered(tiny_model, turns, last_only) for turns in TURNS]
    config = config_for("sft", tmp_path, tiny_model, layout, sft={"only_unmask_final": last_only})
    logged = ranks(2, run_method, "sft", tmp_path / "run", config)[0]
    assert figures(logged) == pytest.approx(
        by_transformers(tiny_model, [samples[:2], samples[2:4], samples[4:]], loss), rel=1e-4
    )
    assert logged[0]["val/loss"] == pytest.approx(loss(load_model(tiny_model), samples).item(), rel=1e-4)
    assert logged[3]["val/loss"] < logged[0]["val/loss"]
    assert logged[1]["perf/tokens"] == len(samples[0].ids) + len(samples[1].ids)


@pytest.mark.parametrize(("layout", "average"), LAYOUTS)
def test_dpo_matches_transformers(ranks, tiny_model, tmp_path, layout, average):
    reference, total = load_model(tiny_model).requires_grad_(False), torch.mean if average else torch.sum

    def loss(model, pairs):
        losses = []
        for pair in pairs:
            chosen, rejected = (total(token_logprobs(model, one) - token_logprobs(reference, one)) for one in pair)
            losses.append(-F.logsigmoid(0.1 * (chosen - rejected)) - 0.02 * total(token_logprobs(model, pair[0])))
        return torch.stack(losses).mean()

    pairs = [[rendered(tiny_model, [row["prompt"], row[side]]) for side in ("chosen", "rejected")] for row in PAIRS]
    settings = {"reference_policy_kl_penalty": 0.1, "sft_loss_weight": 0.02}
    settings |= {"preference_average_log_probs": average, "sft_average_log_probs": average}
    logged = ranks(
        2, run_method, "dpo", tmp_path / "run", config_for("dpo", tmp_path, tiny_model, layout, dpo=settings)
    )[0]
    assert figures(logged) == pytest.approx(
        by_transformers(tiny_model, [pairs[:2], pairs[2:4], pairs[4:]], loss), rel=1e-4
    )
    assert logged[1]["train/preference_loss"] == pytest.approx(0.693147, rel=1e-5)
    assert (logged[3]["val/accuracy"], logged[3]["val/margin"] > 0) == (1, True)


def results(logged):
    return {step: {k: v for k, v in row.items() if not k.startswith("perf/")} for step, row in logged.items()}


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_resuming_at_the_end_of_an_epoch_is_exact(ranks, tiny_model, tmp_path, method):
    changes = {
        "data": {"shuffle": True},
        "checkpointing": {"enabled": True},
        method: {"max_num_epochs": 2, "val_period": 3},
    }
    config = config_for(method, tmp_path, tiny_model, **changes)
    unbroken = results(ranks(2, run_method, method, tmp_path / "a", config)[0])
    first = results(ranks(2, run_method, method, tmp_path / "b", merged(config, {method: {"max_num_steps": 3}}))[0])
    second = results(ranks(2, run_method, method, tmp_path / "b", config)[0])
    assert (list(first), list(second)) == ([0, 1, 2, 3], [4, 5, 6])
    assert first | second == unbroken


def test_the_rate_decays_to_the_last_step_after_a_change_of_batch_size(ranks, tiny_model, tmp_path):
    policy = {"megatron_cfg": {"scheduler": {"lr_decay_style": "linear", "min_lr": 0, "lr_warmup_iters": 0}}}
    config = config_for("sft", tmp_path, tiny_model, policy=policy, checkpointing={"enabled": True})
    run = tmp_path / "run"
    for size, steps in ((3, 1), (1, 2), (1, 99)):
        changes = {"policy": {"train_global_batch_size": size}, "sft": {"max_num_steps": steps, "max_num_epochs": 1}}
        logged = ranks(1, run_method, "sft", run, merged(config, changes))[0]
    assert list(logged) == [3, 4]
    assert Run(run).progress().total == 4
    assert logged[4]["train/lr"] == pytest.approx(logged[3]["train/lr"] / 2)


def test_long_rows_are_dropped_and_counted(ranks, tiny_model, tmp_path):
    config = config_for("sft", tmp_path, tiny_model, policy={"max_total_sequence_length": 50})
    logged = ranks(2, run_method, "sft", tmp_path / "a", config)[0]
    assert (list(logged), logged[2]["train/dropped_rows"], logged[2]["val/dropped_rows"]) == ([0, 1, 2], 3, 3)
    with pytest.raises(InputError, match=r"all 6 rows.* raise policy.max_total_sequence_length"):
        ranks(2, run_method, "sft", tmp_path / "b", merged(config, {"policy": {"max_total_sequence_length": 9}}))


def written_late(method, folder, config):
    """Each write in the background starts only when the next step has changed the weights."""
    from tp.device.checkpoint_io import _SavedInPlace
    from tp.runs.metrics import read_metrics

    write, steps = _SavedInPlace.write, count(2)

    def late(self):
        if current_thread() is not main_thread():
            wanted = next(steps)
            until(lambda: read_metrics(folder)[-1]["step"] == wanted, seconds=60)
        return write(self)

    _SavedInPlace.write = late
    run_method(method, folder, config)
    return next(steps)


def test_a_checkpoint_that_is_written_in_the_background_is_that_of_its_step(ranks, tiny_model, tmp_path):
    config = config_for("sft", tmp_path, tiny_model, checkpointing={"enabled": True, "save_period": 1})
    assert ranks(2, written_late, "sft", tmp_path / "late", config) == [4, 4]
    ranks(2, run_method, "sft", tmp_path / "now", merged(config, {"checkpointing": {"in_background": False}}))
    for pair in zip(*(Checkpoints(tmp_path / run).all() for run in ("late", "now")), strict=True):
        late, now = (Trained(one, Safetensors(tiny_model)) for one in pair)
        assert pair[0].state == pair[1].state and all(torch.equal(late.read(n), now.read(n)) for n in now.names)


def on_a_small_disk(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    run_method(*arguments)


def test_the_latest_and_the_best_are_kept_and_a_failed_save_harms_none(ranks, tiny_model, tmp_path):
    saving = {"enabled": True, "save_period": 1, "keep_top_k": 1, "higher_is_better": True}
    config = config_for("sft", tmp_path, tiny_model, checkpointing=saving, sft={"val_period": 1})
    ranks(1, run_method, "sft", run := tmp_path / "run", config)
    assert ([one.step for one in Checkpoints(run).all()], Checkpoints(run).find("best").step) == ([1, 3], 1)
    longer = merged(config, {"sft": {"max_num_epochs": 2}})
    with pytest.raises(JobError, match=r"cannot write the checkpoint of step 4 .* Earlier checkpoints are whole"):
        ranks(2, on_a_small_disk, "sft", run, longer)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step_1", "step_3"]
    assert list(ranks(1, run_method, "sft", run, longer)[0]) == [4, 5, 6]
    with pytest.raises(InputError, match="the seed or shuffling has changed"):
        ranks(1, run_method, "sft", run, merged(longer, {"data": {"shuffle": True}}))


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_starts_from_anothers_weights(ranks, tiny_model, tmp_path, lora):
    config = config_for("sft", tmp_path, tiny_model, checkpointing={"enabled": True})
    first = ranks(1, run_method, "sft", tmp_path / "a", merged(config, {"policy": {"lora_cfg": {"enabled": lora}}}))[0]
    config = config_for("sft", tmp_path, tiny_model, {"tp": 2})
    second = ranks(2, run_method, "sft", tmp_path / "b", config, init_from=Checkpoints(tmp_path / "a").latest().path)[0]
    assert second[0]["val/loss"] == pytest.approx(first[3]["val/loss"], rel=1e-5)
    assert list(second) == [0, 1, 2, 3]
