"""What a job takes with it."""

import os
import shutil
import subprocess

import pytest

from tp.errors import InputError
from tp.lab.lab import Lab
from tp.lab.resolve import resolve, resolve_on_node
from tp.lab.snapshot import take

ROW = '{"question": "1 + 1?", "answer": "2"}\n'
TOKEN = "hf_" + "a" * 34


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_what_is_copied_and_what_is_left_out(lab, experiment, tmp_path):
    made = experiment()
    experiment(name="other")
    kept = ["common/rewards/token.py", "common/output/parse.py", "common/keep.tmp", "experiments/x/tokenizer.json"]
    left_out = {
        "common/a.tmp": "in .gitignore",
        "common/rewards/draft.py": "in .gitignore",
        "common/.env": "looks like a secret",
        "common/id_ed25519": "looks like a secret",
        "configs/secrets.yaml": "looks like a secret",
        "experiments/x/hf_token.txt": "looks like a secret",
        "experiments/x/notes.txt": "looks like a secret",
        "experiments/x/slurm-12.out": "output",
    }
    write(lab.root, dict.fromkeys([*kept, *left_out, "experiments/x/outputs/a", "common/__pycache__/a.pyc"], ""))
    write(lab.root, {".gitignore": "*.tmp\r\n", "common/.gitignore": "!keep.tmp\ndraft.py\n!\n"})
    write(lab.root, {"experiments/x/notes.txt": f"my key is {TOKEN}"})
    snapshot = take(made, tmp_path / "snapshot")
    copied = {str(file.relative_to(snapshot.root)) for file in snapshot.root.rglob("*") if file.is_file()}
    assert {*kept, "experiments/x/config.yaml", "configs/base/sft.yaml"} <= copied
    assert snapshot.left_out == left_out | {"experiments/x/outputs": "output"}
    assert not [name for name in copied if name in left_out or any(w in name for w in ("other", "outputs", "pycache"))]
    assert all(name in "\n".join(snapshot.notices) for name in left_out)
    assert snapshot.commit is None


def test_editing_the_lab_changes_nothing(lab, experiment, tmp_path):
    write(tmp_path, {"site/seed.yaml": "defaults: steps.yaml\ngrpo: {seed: 7}", "site/steps.yaml": "project: p"})
    write(lab.root, {".gitignore": "private.yaml", "configs/private.yaml": "grpo: {val_period: 3}"})
    experiment("grpo: {max_num_steps: 5}", name="parent")
    made = experiment(f"defaults: [../parent/config.yaml, {tmp_path}/site/seed.yaml, ../../configs/private.yaml]")
    resolved = resolve(made)
    snapshot = take(made, tmp_path / "snapshot")
    assert not snapshot.notices
    shutil.rmtree(tmp_path / "site")
    for folder in ("experiments", "configs"):
        shutil.rmtree(lab.root / folder)
    assert resolve_on_node(snapshot.root, resolved.inputs).stored == resolved.stored
    assert resolve(snapshot.experiment()).stored == resolved.stored
    assert [resolved.stored["grpo"][key] for key in ("max_num_steps", "seed", "val_period")] == [5, 7, 3]


def test_data_that_is_left_out_is_read_in_place(lab, experiment, tmp_path):
    made = experiment("data: {train: {data_path: big/*.jsonl}, validation: {data_path: val.jsonl}}")
    write(lab.root, {".gitignore": "part*", "experiments/x/big/part1.jsonl": ROW, "experiments/x/val.jsonl": ROW})
    snapshot = take(made, tmp_path / "snapshot")
    context = resolve_on_node(snapshot.root, resolve(made).inputs).context
    assert context.locate("big/*.jsonl") == made.folder / "big/*.jsonl"
    assert context.locate("val.jsonl") == snapshot.root / "experiments/x/val.jsonl"


def test_links_are_copied_as_files_and_oddities_skipped(lab, experiment, tmp_path):
    made = experiment()
    (lab.root / "configs").rename(tmp_path / "shared")
    (lab.root / "configs").symlink_to(tmp_path / "shared")
    (made.folder / "loop").symlink_to(lab.root)
    (made.folder / "broken").symlink_to("absent")
    os.mkfifo(made.folder / "pipe")
    snapshot = take(made, lab.runs / "1/snapshot")
    assert not any(path.is_symlink() for path in snapshot.root.rglob("*"))
    assert (snapshot.root / "configs/base/sft.yaml").is_file()
    assert {name.rpartition("/")[2] for name in snapshot.left_out} == {"loop", "broken", "pipe"}
    assert Lab.find(snapshot.root / "configs") == lab


def test_a_secret_in_a_needed_file_stops_it(experiment, tmp_path):
    with pytest.raises(InputError, match=r"config.yaml:1: looks like a secret"):
        take(experiment(f"# {TOKEN}"), tmp_path / "snapshot")
    assert not (tmp_path / "snapshot").exists()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_recorded(experiment, tmp_path):
    made = experiment()
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"], ["rev-parse", "HEAD"]):
        head = subprocess.run(["git", *identity, *command], check=True, capture_output=True, text=True).stdout.strip()
    clean = take(made, tmp_path / "a")
    made.config_file.write_text("project: edited")
    edited = take(made, tmp_path / "b")
    assert (clean.commit, clean.dirty, edited.commit, edited.dirty) == (head, False, head, True)
    assert head in (tmp_path / "a/snapshot.json").read_text()
