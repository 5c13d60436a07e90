"""Random access, the validation cut, mixing, and the checks on the login node."""

import sys
import tempfile
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tp.data import hosted
from tp.data.config import DataConfig, PairData, PromptData
from tp.data.order import row_at
from tp.data.splits import open_data, skim_data
from tp.errors import InputError


@pytest.fixture
def numbered(save_rows):
    def source(count, tag="a", **settings):
        rows = [{"question": f"{tag}{i}", "answer": i, "tag": tag} for i in range(count)]
        return {"data_path": save_rows(rows, f"{tag}.jsonl"), **settings}

    return source


def numbers(rows):
    return [int(row.answer) for row in rows]


@pytest.mark.parametrize("rows", [1, 2, 3, 64, 65, 1000])
def test_the_order_is_a_permutation(rows):
    assert sorted(row_at(i, rows, seed=1, epoch=0) for i in range(rows)) == list(range(rows))


def test_each_seed_and_epoch_has_its_own_order():
    orders = {tuple(row_at(i, 30, seed=s, epoch=e) for i in range(30)) for s in range(3) for e in range(3)}
    assert len(orders) == 9
    firsts = Counter(row_at(0, 5, seed=seed, epoch=0) for seed in range(1000))
    assert all(150 < firsts[row] < 250 for row in range(5))


def test_the_order_never_changes_since_old_runs_resume_by_it():
    assert [row_at(i, 10**9, seed=42, epoch=1) for i in range(3)] == [619579285, 268101329, 556013187]


def test_rows_by_index(numbered, here):
    splits = open_data(DataConfig(train=numbered(10)), here, seed=0)
    assert numbers(splits.train) == list(range(10)) and splits.validation is None
    assert numbers(splits.train[-2:]) == [8, 9]
    assert splits.train[3].origin.endswith("a.jsonl:4") and splits.train[3].extra == {"tag": "a"}


@pytest.mark.parametrize(("size", "count"), [(0.001, 1), (0.1, 5), (7, 7), (52, 52)])
def test_the_validation_cut_partitions_the_rows(numbered, here, size, count):
    splits = open_data(DataConfig(train=numbered(53, split_validation_size=size)), here, seed=0)
    train, validation = numbers(splits.train), numbers(splits.validation)
    assert len(validation) == count and sorted(train + validation) == list(range(53)) and train == sorted(train)


def test_the_holdout_gives_way_to_other_validation_data_and_to_training(numbered, here):
    def sizes(train, **settings):
        splits = open_data(DataConfig(train=train, holdout=0.07, **settings), here, seed=0)
        return len(splits.train), len(splits.validation or ())

    assert sizes(numbered(100)) == (93, 7)
    assert sizes(numbered(100), validation=numbered(3, "b")) == (100, 3)
    assert sizes(numbered(100, split_validation_size=2)) == (98, 2)
    assert sizes(numbered(1)) == (1, 0)


def test_by_row_only_a_source_with_a_seed_has_the_same_cut_in_every_run(numbered, here):
    def held(run_seed, **settings):
        config = DataConfig(train=numbered(100, split_validation_size=10, **settings), split_by="row")
        return numbers(open_data(config, here, seed=run_seed).validation)

    assert held(1) != held(2) == held(2)
    assert held(1, seed=0) == held(2, seed=0)


def test_sources_without_weights_are_joined(numbered, here):
    train = open_data(DataConfig(train=[numbered(3), numbered(2, "b")]), here, seed=0).train
    assert [row.prompt[0]["content"] for row in train] == ["a0", "a1", "a2", "b0", "b1"]


def test_weights_are_shares_and_no_row_is_left_out_or_leaks(numbered, here):
    sources = [numbered(90, weight=3), numbered(12, "b", weight=1, split_validation_size=4)]
    splits = open_data(DataConfig(train=sources), here, seed=0)
    seen = Counter(row.prompt[0]["content"] for row in splits.train)
    assert Counter(row.extra["tag"] for row in splits.train) == {"a": 90, "b": 30}
    assert len(seen) == 98 and set(seen.values()) == {1, 3, 4}
    assert not seen.keys() & {row.prompt[0]["content"] for row in splits.validation}
    assert {row.extra["tag"] for row in splits.train[:30]} == {"a", "b"}
    assert "repeats its 8 rows to make 30" in splits.notes[0]


def test_a_source_overrides_the_defaults(numbered, here, save_rows):
    default = {"prompt_file": save_rows("<{}>", "prompt.txt"), "system_prompt": "S"}
    config = DataConfig(train=numbered(1), validation=numbered(1, prompt_template="[{}]"), default=default)
    splits = open_data(config, here, seed=0)
    assert [turn["content"] for turn in splits.train[0].prompt + splits.validation[0].prompt] == [
        "S",
        "<a0>",
        "S",
        "[a0]",
    ]


def test_the_fingerprint_follows_the_rows_and_not_the_file(save_rows, here):
    def fingerprint(name, content, **settings):
        config = DataConfig(train={"data_path": save_rows(content, name), **settings})
        return open_data(config, here, seed=0).train.fingerprint

    first = fingerprint("a.jsonl", [{"question": "Q", "answer": 1}])
    assert first == fingerprint("b.csv", "question,answer\nQ,1\n")
    assert first != fingerprint("a.jsonl", [{"question": "Q", "answer": 2}])
    assert first != fingerprint("b.csv", "question,answer\nQ,1\n", system_prompt="S")


def test_ranks_may_open_at_once_and_nothing_is_left_behind(numbered, here, tmp_path, monkeypatch, save_rows):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    config = DataConfig(train=numbered(1000))
    with ThreadPoolExecutor(4) as ranks:
        opened = list(ranks.map(lambda _: open_data(config, here, seed=0).train, range(4)))
    save_rows("{broken", "a.jsonl")
    assert all(numbers(rows) == list(range(1000)) for rows in opened)
    with pytest.raises(InputError):
        open_data(config, here, seed=0)
    assert not any(scratch.iterdir())


@pytest.mark.slow
def test_memory_does_not_grow_with_rows(numbered, here):
    def peak(count):
        config = DataConfig(train=numbered(count, split_validation_size=0.5))
        tracemalloc.start()
        try:
            assert len(open_data(config, here, seed=0).train) == count // 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < 1.5 * peak(2_000)


def findings(config, context):
    return [(finding.key, finding.message) for finding in config.check(context)]


def test_validation_reads_the_first_rows_as_the_method_will(numbered, here):
    assert findings(PromptData(train=numbered(3)), here) == []
    ((key, message),) = findings(PairData(train=[numbered(3)]), here)
    assert key == "train.0.data_path" and "a.jsonl:1: has no column chosen" in message


def test_submission_reads_all_of_a_small_file(save_rows, here):
    config = PromptData(train={"data_path": save_rows([{"prompt": "Q"}] * 500 + [{"prompt": ""}])})
    assert findings(config, here) == []
    with pytest.raises(InputError, match=r"rows\.jsonl:501: prompt is empty"):
        skim_data(config, here, seed=0)


def test_settings_that_cannot_work(numbered, here):
    config = DataConfig(train=[numbered(2, weight=1), numbered(2, "b")], validation=numbered(2, "c", weight=1))
    assert [key for key, _ in findings(config, here)] == ["train.1", "validation.weight"]
    source = DataConfig(train={"prompt_template": r"\boxed{}", "system_prompt_file": "gone.txt"}).train
    assert [key for key, _ in findings(source, here)] == ["prompt_template", "system_prompt_file", "data_path"]
    with pytest.raises(InputError, match="leaves none of the 2 row"):
        skim_data(DataConfig(train=numbered(2, split_validation_size=2)), here, seed=0)


@pytest.mark.slow
def test_a_hosted_set_is_saved_at_submission_and_then_needs_no_library(save_rows, here, tmp_path, monkeypatch):
    """The library loads a folder as it loads a repository: by the configurations in its card."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    card = "---\nconfigs:\n- config_name: hard\n  data_files:\n  - {split: test, path: b.jsonl}\n---\n"
    save_rows(card, "team/sums/README.md")
    calls = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {k: 1}}}]} for k in "ab"]
    local = save_rows([{"messages": [{"role": "user", "content": "Q"}, call]} for call in calls], "team/sums/b.jsonl")
    config = DataConfig(train={"dataset_name": "team/sums", "subset": "hard", "split": "test"})
    assert findings(config, here) == [] and not hosted.saved_path(config.train, here).exists()
    config.fetch(here)
    with pytest.raises(InputError, match=r"cannot load the data set team/sums.*'hard'"):
        DataConfig(train={"dataset_name": "team/sums", "subset": "easy"}).fetch(here)
    monkeypatch.setitem(sys.modules, "datasets", None)
    expected = open_data(DataConfig(train={"data_path": local}), here, seed=0).train
    assert list(open_data(config, here, seed=0).train) == list(expected)
