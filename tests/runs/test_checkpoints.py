"""Damage is found and named, and nothing is deleted that somebody still needs."""

import errno
import json
import shutil
from contextlib import suppress

import pytest

from tp.errors import InputError
from tp.runs import pins
from tp.runs.checkpoint import Checkpoint, Damaged
from tp.runs.checkpoints import Checkpoints
from tp.runs.disks import full_disk
from tp.runs.files import append_lines
from tp.runs.holds import hold_for_job, holding
from tp.runs.init_from import adopt_weights
from tp.runs.records import Attempt, History, Origin


def save(run, *losses, first=1, series=0):
    checkpoints = Checkpoints(run.dir)
    for step, loss in enumerate(losses, first):
        (checkpoints.draft(step) / "tensors").mkdir(parents=True)
        (checkpoints.draft(step) / "tensors/a").write_bytes(bytes([step]) * 100)
        checkpoints.publish(step, {"val/loss": loss}, {"ranking": {"metric": "val/loss", "series": series}})
    return checkpoints


def flip(file, place=50, bit=0):
    content = bytearray(file.read_bytes())
    content[place] ^= 1 << bit
    file.write_bytes(content)


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints.all()]


DAMAGE = {
    "tensors/a has other bytes": lambda folder: flip(folder / "tensors/a"),
    "tensors/a has 7 bytes, and was written with 100": lambda folder: (folder / "tensors/a").write_bytes(b"7" * 7),
    "tensors/a is missing": lambda folder: (folder / "tensors/a").unlink(),
    "checkpoint.json is missing or damaged": lambda folder: (folder / "checkpoint.json").write_text("{"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_a_job_goes_back(make_run, tp, capfd, message):
    checkpoints = save(run := make_run("a", entry="any:thing"), 3, 2, 1)
    assert tp("job", "verify", "a", "--json").json()["sound"]
    DAMAGE[message](checkpoints.folder / "step_3")
    code, out, _ = tp("job", "verify", "a", "--json")
    assert code == 1
    assert [message in one["detail"] for one in json.loads(out)["checks"][:3]] == [False, False, True]
    assert checkpoints.newest_sound().step == 2
    assert f"step_3/{message}" in capfd.readouterr().out
    assert tp("job", "status", run.id, "--json").json()["damaged_checkpoints"] == ["damaged-step_3"]


def test_no_flipped_bit_changes_what_a_record_says(make_run):
    whole = save(make_run("a"), 0.25).latest()
    record = whole.path / "checkpoint.json"
    for place in range(record.stat().st_size):
        for bit in (0, 1):
            flip(record, place, bit)
            with suppress(Damaged):
                assert Checkpoint.read(whole.path) == whole
            flip(record, place, bit)


def test_a_checkpoint_under_another_steps_name_is_damaged(make_run, tp):
    checkpoints = save(make_run("a"), 3, 2, 1)
    (checkpoints.folder / "step_1").rename(checkpoints.folder / "step_4")
    assert checkpoints.newest_sound().step == 3
    (own := checkpoints.folder / "step_3.bak").mkdir()
    tp("job", "clean", "--checkpoints", "--yes")
    assert sorted(checkpoints.folder.iterdir()) == [checkpoints.folder / "step_3", own]


def test_with_no_sound_checkpoint_nothing_is_moved(make_run):
    checkpoints = save(make_run("a"), 1)
    flip(checkpoints.folder / "step_1/tensors/a")
    with pytest.raises(InputError, match=r"no checkpoint is sound: .*step_1/tensors/a has other bytes"):
        checkpoints.newest_sound()
    assert steps(checkpoints) == [1]


def test_the_best_is_among_like_numbers_and_the_earlier_best_stays(make_run):
    save(run := make_run("a"), 0.1, 0.2)
    checkpoints = save(run, 5, 6, 7, first=3, series=1)
    checkpoints.prune(1)
    assert (checkpoints.find("best").step, steps(checkpoints)) == (3, [1, 3, 5])


def test_a_hold_lasts_as_long_as_its_job_or_command(make_run, tp, monkeypatch):
    monkeypatch.setattr("tp.cluster.slurm.call", lambda *_, **__: "900002|PENDING|N/A|Priority\n")
    checkpoints = save(run := make_run("a"), 4, 3, 2, 1)
    hold_for_job(run.dir, "1", holder := make_run("export", "never"))
    with holding(run.dir, "2"):
        checkpoints.prune(0)
    assert steps(checkpoints) == [1, 2, 4]
    assert "a stays, since export needs it" in tp("job", "clean", "a", "--yes").err
    tp("job", "clean", "--checkpoints", "--yes")
    assert steps(checkpoints) == [1, 4]
    History(attempts=(Attempt(launch=0, started=1, nodes="n", outcome="failed"),)).write(holder.dir / "history.json")
    checkpoints.prune(0)
    assert steps(checkpoints) == [4]


def test_clean_spares_the_only_copy_of_initial_weights(make_run, tp):
    save(parent := make_run("parent"), 2, 1)
    adopt_weights(make_run("child", "failed", init_from=Origin(dir=str(parent.dir), step="latest")))
    assert tp("job", "status", "child", "--json").json()["init_from"] == {"run": "parent", "step": 2}
    assert "child" in tp("job", "clean", "--dry-run").out
    assert "child" not in tp("job", "clean", "--state", "failed", "--state", "completed", "--dry-run").out
    shutil.rmtree(parent.dir / "checkpoints/step_2")
    _, out, err = tp("job", "clean", "--yes")
    assert (out, "child stays, with the only copy" in err) == ("Nothing to delete.\n", True)
    assert "only copy" in tp("job", "clean", "child", "--dry-run").out


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_run_keeps_its_checkpoints_and_the_others_are_cleaned(make_run, tp, message):
    damaged, sound = (save(make_run(name), 3, 2, 1) for name in "ab")
    DAMAGE[message](damaged.folder / "step_3")
    code, _, err = tp("job", "clean", "--checkpoints", "--yes")
    assert (code, len(damaged.paths()), steps(sound)) == (0, 3, [3])
    assert message in err


@pytest.mark.parametrize(
    ("stretch", "said"),
    [
        (b'{"step": 3, "tr', None),
        (b'{"step": 3, "tr\n{"rewind": 2}\n', None),
        (b"\0" * 90, "line 3"),
        (b'{"step": 3,\nxx\n{"step": 5}\n', "lines 3 to 4"),
    ],
)
def test_a_damaged_stretch_of_metrics_is_reported(make_run, tp, stretch, said):
    with (make_run("a", accuracies=[0.1, 0.2]).dir / "metrics.jsonl").open("ab") as file:
        file.write(stretch)
    code, _, err = tp("job", "metrics", "a", "--json")
    assert code == 0 and (f"metrics.jsonl is damaged in {said}," in err if said else err == "")


def test_a_full_disk_is_named(tmp_path):
    (file := tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(OSError) as raised:
        append_lines(file, [{"step": 1}])
    assert full_disk(raised.value).startswith(f"cannot write {file}: No space left")
    wrapped = RuntimeError("a library's words")
    wrapped.__cause__ = OSError(errno.EDQUOT, "Disk quota exceeded")
    assert str(tmp_path) in full_disk(wrapped, tmp_path)
    assert full_disk(OSError(errno.EIO, "Input/output error")) is None


def test_a_fingerprint_of_140_gb_reads_little_and_sees_a_changed_tensor(tmp_path):
    files = [tmp_path / f"{number}.safetensors" for number in range(28)]
    for file in files:
        with file.open("wb") as sparse:
            sparse.truncate(5 * 10**9)

    def bytes_read():
        with open("/proc/thread-self/io") as counters:
            return int(counters.readline().split()[1])

    before = bytes_read()
    original = pins.fingerprint(files)
    assert bytes_read() - before < 20 << 20
    with files[9].open("r+b") as shard:
        shard.seek(10**9)
        shard.write(b"1" * 35_000_000)  # a quarter of one attention matrix of a 70B model
    assert pins.fingerprint(files) != original
