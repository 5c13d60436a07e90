"""The order of samples and the loader's position, with real Energon and real ranks, and without a model."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.fixtures.shards import chat, numbered, prepare
from tests.support.jobs import make_job, merged
from tp.errors import InputError

pytestmark = pytest.mark.slow
EVERY = list(range(45))


def config(model, path, size=4, data=(), train=(), energon=(), **more):
    loader = {"model_family": "text", "num_workers": 0, "shuffle_buffer_size": 6, **dict(energon)}
    source = {"path": str(path), **dict(train)}
    base = {
        "policy": {"model_name": str(model), "train_global_batch_size": size, "max_total_sequence_length": 64},
        "data": {"backend": "energon", "train": source, "energon": loader, **dict(data)},
    }
    return merged(base, more)


class Reader:
    """The feeds of an SFT job, on one rank."""

    def __init__(self, settings):
        from megatron.core import parallel_state

        from tp.data.tokens import ChatTokenizer
        from tp.device import world
        from tp.device.clock import Clock
        from tp.methods.sft.energon import open_loaders

        sys.path.append(str(Path(__file__).with_name("plugin")))
        world.start("cpu")
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel()
        job = make_job("sft", Path("run").absolute(), settings)
        policy = job.config.policy
        self.tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, job.context)
        training = SimpleNamespace(tokenizer=self.tokenizer, clock=Clock())
        self.loader, self.held_out = open_loaders(job, job.config.data, training)
        self.size = policy.train_global_batch_size

    def batch(self, loader=None, size=None):
        """The replies in each row of the next batch, over all ranks."""
        from tp.device import world

        if (rows := (loader or self.loader).take(size or self.size)) is None:
            return None
        return [row for theirs in world.gather([list(map(self.reply, row)) for row in rows]) for row in theirs]

    def reply(self, sample):
        text = self.tokenizer.decode([token for token, kept in zip(sample.ids, sample.trained, strict=True) if kept])
        return int(text) if text.isdecimal() else text

    def rest(self):
        return list(iter(self.batch, None))

    def save(self, folder):
        return json.loads(json.dumps(self.loader.save(self.loader.state(), folder)))


def flat(batches):
    return [reply for batch in batches for row in batch for reply in row]


def read_each(*configs):
    return [Reader(settings).rest() for settings in configs]


def resume_everywhere(settings, folder, every):
    """The batches of an unbroken run, and of one that starts anew from its own checkpoint after every few."""
    unbroken, pieces, saved = Reader(settings).rest(), [], None
    while len(pieces) <= len(unbroken) and None not in pieces:
        with closing((reader := Reader(settings)).loader):
            if saved:
                reader.loader.restore(saved, folder)
            pieces += [reader.batch() for _ in range(every)]
            saved = reader.save(folder)
    return unbroken, [batch for batch in pieces if batch is not None]


@pytest.mark.parametrize(
    ("count", "size", "every", "energon"),
    [
        (2, 8, 2, {"num_workers": 2, "checkpoint_every_sec": 1e-6, "prefetch_factor": 1}),
        (1, 4, 1, {"max_samples_per_sequence": 3}),
        (1, 3, 1, {"packing_buffer_size": 7}),
    ],
    ids=["dp2 with two workers", "no workers", "packs"],
)
def test_a_pass_has_each_sample_once_wherever_it_is_resumed(
    ranks, tiny_model, shards, tmp_path, count, size, every, energon
):
    settings = config(tiny_model, shards, size, energon=energon, sft={"max_num_epochs": 2})
    unbroken, resumed = ranks(count, resume_everywhere, settings, tmp_path, every)[0]
    assert resumed == unbroken
    assert {len(batch) for batch in unbroken[:-1]} == {size}
    assert sorted(flat(unbroken)) == sorted(EVERY * 2)
    # One batch may hold the end of a pass and the start of the next.
    first = [batch for i, batch in enumerate(unbroken) if len(flat(unbroken[: i + 1])) <= 45]
    second = [batch for i, batch in enumerate(unbroken) if len(flat(unbroken[:i])) >= 45]
    for part in (first, second):
        assert len(set(flat(part))) == len(flat(part)) > 35
    assert flat(unbroken)[:10] != flat(unbroken)[45:55]


def test_a_worker_that_gave_nothing_since_a_resume_keeps_its_place(ranks, tiny_model, tmp_path):
    folder = prepare(tmp_path / "set", {"train": numbered(range(7))})
    unbroken, resumed = ranks(
        1, resume_everywhere, config(tiny_model, folder, 1, energon={"num_workers": 2}), tmp_path, 1
    )[0]
    assert resumed == unbroken
    assert sorted(flat(unbroken)) == list(range(7))


def test_replicas_and_workers_may_outnumber_the_samples(ranks, tiny_model, tmp_path):
    folder = prepare(tmp_path / "set", {"train": numbered([7])})
    [batches] = ranks(2, read_each, config(tiny_model, folder, energon={"num_workers": 2}, sft={"max_num_epochs": 2}))[
        1
    ]
    assert batches == [[[7], [7]]]


def test_settings_that_change_the_order(ranks, tiny_model, shards, tmp_path):
    single = prepare(tmp_path / "set", {"train": numbered(EVERY)})
    cases = {
        "usual": config(tiny_model, shards),
        "again": config(tiny_model, shards, energon={"watchdog_timeout_seconds": None}),
        "offset": config(tiny_model, shards, energon={"seed_offset": 1}),
        "seed": config(tiny_model, shards, sft={"seed": 1}),
        "in order": config(tiny_model, shards, data={"shuffle": False}),
        "no buffer": config(tiny_model, single, energon={"shuffle_buffer_size": 0}),
        "buffer": config(tiny_model, single),
        "slices": config(tiny_model, single, energon={"shuffle_buffer_size": 0, "max_samples_per_sequence": 5}),
    }
    order = dict(zip(cases, map(flat, ranks(1, read_each, *cases.values())[0]), strict=True))
    assert all(sorted(one) == EVERY for one in order.values())
    assert order["usual"] == order["again"]
    assert len({tuple(order[name]) for name in ("usual", "offset", "seed", "in order")}) == 4
    assert order["in order"] == order["no buffer"] == EVERY != order["buffer"]
    assert all(number < place + 6 for place, number in enumerate(order["buffer"]))
    assert order["slices"] != EVERY
    for start in range(0, 45, 5):
        assert [number for number in order["slices"] if start <= number < start + 5] == EVERY[start : start + 5]


def lengths(virtual, packed, limited):
    reader, packs = Reader(virtual), Reader(packed)
    rows = [[len(sample.ids) for sample in row] for row in packs.loader.take(100)]
    held = [reader.batch(reader.held_out(), 100), reader.batch(reader.held_out(), 100)]
    capped = Reader(limited)
    return reader.loader.steps(4), reader.rest(), rows, held, capped.batch(capped.held_out(), 100)


def test_settings_that_change_lengths(ranks, tiny_model, shards):
    validation = {"path": str(shards)}
    virtual = config(
        tiny_model,
        shards,
        train={"virtual_epoch_length": 7},
        data={"validation": validation},
        sft={"max_num_epochs": 2},
    )
    packed = config(tiny_model, shards, energon={"packing_buffer_size": 20})
    limited = config(tiny_model, shards, data={"validation": validation | {"limit": 2}})
    steps, batches, packs, held, capped = ranks(1, lengths, virtual, packed, limited)[0]
    assert steps == len(batches) == 14
    assert sorted(flat(batches)[:45]) == EVERY, "a new virtual epoch goes on in the same pass"
    assert sum(map(len, packs)) == 45
    assert max(map(sum, packs)) <= 64
    assert len(packs) < 28
    assert flat(held[:1]) == flat(held[1:]) == list(range(100, 109))
    assert flat([capped]) == list(range(100, 108))


def with_workers(settings, diary, ahead):
    """Takes one sample, lets the workers get as far as they will, and sends them what Slurm would."""
    reader = Reader(settings)
    reader.loader.take(1)
    deadline = time.monotonic() + 120
    while len(diary.read_text().splitlines()) < ahead and time.monotonic() < deadline:
        time.sleep(0.02)
    reader.loader.state()  # it waits for a worker that is in the middle of a sample
    noted = [json.loads(line)[0] for line in diary.read_text().splitlines()]
    for worker in set(noted):
        os.kill(worker, signal.SIGTERM)
    rest = reader.rest()
    return noted, len(flat(rest)), [worker for worker in set(noted) if Path(f"/proc/{worker}").exists()], os.getpid()


def test_workers_read_ahead_outlive_sigterm_and_end_with_the_pass(ranks, tiny_model, shards, tmp_path):
    diary = tmp_path / "diary"
    encoder = {"name": "diary", "options": {"file": str(diary)}}
    settings = config(tiny_model, shards, energon={"num_workers": 3, "prefetch_factor": 4, "task_encoder": encoder})
    noted, rest, alive, rank = ranks(1, with_workers, settings, diary, 13)[0]
    assert len(noted) == 1 + 3 * 4
    assert len(set(noted) - {rank}) == 3
    assert (rest, alive) == (44, [])


def reread(settings, diary, folder):
    """How many samples are encoded again, though they were trained on, when a run is resumed."""
    with closing((first := Reader(settings)).loader):
        seen = flat([first.batch(size=30)])
        saved = first.save(folder)
    diary.unlink()
    (second := Reader(settings)).loader.restore(saved, folder)
    assert sorted(seen + flat(second.rest())) == EVERY
    return sum(int(json.loads(line)[1]) in seen for line in diary.read_text().splitlines())


@pytest.mark.parametrize(("seconds", "again"), [(1e-6, range(2)), (1e6, range(29, 31))])
def test_checkpoint_every_sec_bounds_what_is_read_again(ranks, tiny_model, shards, tmp_path, seconds, again):
    encoder = {"name": "diary", "options": {"file": str(tmp_path / "diary")}}
    loader = {"num_workers": 1, "checkpoint_every_sec": seconds, "task_encoder": encoder}
    assert ranks(1, reread, config(tiny_model, shards, energon=loader), tmp_path / "diary", tmp_path)[0] in again


def logged(settings, file):
    with file.open("w") as log:
        os.dup2(log.fileno(), 2)
        sys.stderr = log
        reader = Reader(settings)
        batches = reader.rest()
    return batches, (reader.loader.dropped, reader.loader.skipped), file.read_text()


def test_the_watchdog_says_where_a_slow_sample_is(ranks, tiny_model, tmp_path):
    folder = prepare(tmp_path / "set", {"train": numbered([7])})
    encoder = {"name": "diary", "options": {"file": str(tmp_path / "diary"), "seconds": 1}}
    settings = config(tiny_model, folder, energon={"watchdog_timeout_seconds": 0.01, "task_encoder": encoder})
    batches, _, log = ranks(1, logged, settings, tmp_path / "log")[0]
    assert batches == [[[7]]]
    assert "has waited 0.01 s" in log
    assert "pipeline.py" in log


@pytest.mark.parametrize("energon", [{"num_workers": 1}, {"packing_buffer_size": 3}])
def test_no_sample_is_left_out_uncounted(ranks, tiny_model, tmp_path, energon):
    bad = [{"json": b"{"}, {"json": {"messages": chat("?" * 99, "long")}}]
    folder = prepare(tmp_path / "set", {"train": numbered(range(3)) + bad + numbered([3])})
    with pytest.raises(InputError, match=r"set/train.tar/train_3: its json file is not JSON.*skip_bad_rows"):
        ranks(1, read_each, config(tiny_model, folder, energon=energon))
    lenient = config(tiny_model, folder, energon=energon, data={"skip_bad_rows": True})
    batches, dropped, log = ranks(1, logged, lenient, tmp_path / "log")[0]
    assert (sorted(flat(batches)), dropped) == ([0, 1, 2, 3], (1, 1))
    assert "skipped" in log


def failures(*configs):
    messages = []
    for settings in configs:
        with pytest.raises(InputError) as caught:
            Reader(settings).rest()
        messages.append(str(caught.value))
    return messages


def test_a_set_that_gives_nothing_is_an_error(ranks, tiny_model, shards, tmp_path):
    cut = prepare(tmp_path / "set", {"train": numbered(range(20))})
    os.truncate(cut / "train.tar", 5000)
    short = config(tiny_model, shards, train={"virtual_epoch_length": 3}, policy={"max_total_sequence_length": 8})
    long, torn = ranks(1, failures, short, config(tiny_model, cut, energon={"num_workers": 1}))[0]
    assert "0 are broken and 45 too long" in long
    assert "cannot read the split train of" in torn
    assert "\n" not in torn


def blend(folder, shards, kind, **amounts):
    captions = prepare(folder / "captions", {"train": [{"txt": "caption"}] * 5}, {"form": "caption"})
    entries = [{"path": str(shards)}, {"path": captions.name, **amounts}]
    file = folder / f"{kind}.yaml"
    described = {"__module__": "megatron.energon", "__class__": "MetadatasetV2"}
    file.write_text(json.dumps(described | {"splits": {"train": {kind: entries}}}))
    return file


COOKERS = {"cookers": [{"name": "caption", "has_subflavors": {"form": "caption"}}, "generic_conversation"]}


def test_subflavors_choose_the_cooker_in_a_blend(ranks, tiny_model, shards, tmp_path):
    settings = config(tiny_model, blend(tmp_path, shards, "blend_epochized", repetitions=2), 8, energon=COOKERS)
    unbroken, resumed = ranks(1, resume_everywhere, settings, tmp_path, 1)[0]
    assert resumed == unbroken
    assert sorted(flat(unbroken), key=str) == sorted(EVERY + ["caption"] * 10, key=str)


def test_a_weighted_blend_needs_a_virtual_epoch(ranks, tiny_model, shards, tmp_path):
    file = blend(tmp_path, shards, "blend", weight=3)
    with pytest.raises(InputError, match="virtual_epoch_length"):
        ranks(1, read_each, config(tiny_model, file, energon=COOKERS))
    settings = config(tiny_model, file, 50, train={"virtual_epoch_length": 4}, energon=COOKERS)
    unbroken, resumed = ranks(1, resume_everywhere, settings, tmp_path, 1)[0]
    assert resumed == unbroken
    assert len(flat(unbroken)) == 200
    assert 130 < flat(unbroken).count("caption") < 170


def refusals(settings, others, folder):
    (reader := Reader(settings)).batch()
    saved, messages = reader.save(folder), []
    for other in others:
        try:
            Reader(other).loader.restore(saved, folder)
            messages.append(None)
        except InputError as error:
            messages.append(str(error).partition(" changed since")[0])
    return messages


def test_a_resume_names_what_changed(ranks, tiny_model, shards, tmp_path):
    moved = shutil.copytree(shards, tmp_path / "moved")
    template = {"tokenizer": {"chat_template": "plain"}}
    changes = [
        (config(tiny_model, moved, 8, energon={"prefetch_factor": 5}), None),
        (config(tiny_model, shards, train={"split": "val"}), "the training data"),
        (config(tiny_model, shards, energon={"num_workers": 1}), "data.energon.num_workers"),
        (config(tiny_model, shards, sft={"seed": 3}), "the seed or shuffling"),
        (config(tiny_model, shards, policy=template), "the tokenizer, its template or the processor"),
    ]
    others, named = zip(*changes, strict=True)
    assert ranks(1, refusals, config(tiny_model, shards), others, tmp_path)[0] == list(named)
