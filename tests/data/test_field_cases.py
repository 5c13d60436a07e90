"""The files of tests/cases are read as their authors meant them, or the user is told."""

import gzip
import json
from collections import Counter
from dataclasses import replace

import pytest

import tp
from tests.data.test_formats import turn
from tp.data import source as source_module
from tp.data.config import ConversationData, PromptData
from tp.data.rows import MOST_COLUMNS
from tp.data.source import Source
from tp.data.source_config import SourceConfig
from tp.data.splits import open_data, skim_data
from tp.errors import InputError

HI, HELLO, NO = turn("user", "Hi"), turn("assistant", "Hello"), turn("assistant", "No")
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oslo"}}}


@pytest.fixture
def read(cases, here):
    def rows_and_notes(name, need=None, **settings):
        source = Source(SourceConfig(data_path=str(next(cases.glob(f"{name}.*"))), **settings), here, need)
        return list(source), "\n".join(source.notes)

    return rows_and_notes


@pytest.mark.parametrize("name", ["nemo_pref", "helpsteer3", "swift_dpo", "openai_dpo"])
def test_layouts_of_pairs(read, name):
    (row,), notes = read(name, "pairs")
    assert (row.messages, row.chosen, row.rejected, notes) == ([HI], [HELLO], [NO], "")
    assert read(name, "conversations")[0][0].messages == [HI, HELLO]


def test_a_preference_for_the_second_response_and_for_neither(source_of):
    row = {"context": [HI], "response1": "No", "response2": "Hello"}
    source = source_of([row | {"overall_preference": number} for number in (0, 3, 0)], need="pairs")
    assert [one.chosen for one in source] == [[HELLO]]
    assert "rows.jsonl:1: 2 row(s) prefer neither" in source.notes[0]


@pytest.mark.parametrize("name", ["swift_agent", "xlam", "double_args", "tool_call"])
def test_tool_calls(read, name):
    (row,), notes = read(name, "conversations")
    assert (row.messages[1], notes) == (turn("assistant", "", tool_calls=[CALL]), "")
    assert row.tools[0]["function"]["parameters"]["properties"]["port"]["type"] == "string"


def test_calls_in_turns_of_their_own_are_one_reply(source_of):
    call = turn("tool_call", json.dumps(CALL["function"]))
    (row,) = source_of([{"messages": [HI, HELLO, call, call]}])
    assert row.messages == [HI, HELLO | {"tool_calls": [CALL, CALL]}]


def test_simple_layouts(read):
    assert read("value_parts", "conversations")[0][0].messages == [HI, HELLO]
    assert read("same_prompt_twice", "prompts")[0][0].prompt == [turn("user", "6*7?")]
    assert read("slime", "prompts")[0][0].answer == "42"
    assert read("plain_text", "conversations")[0][0].is_plain_text
    assert read("hermes", "conversations")[0][0].tools is None
    with pytest.raises(InputError, match="set input_key to text"):
        read("plain_text", "prompts")


def test_three_names_of_reasoning(read):
    rows, notes = read("reasoning_field", "conversations")
    assert [row.messages[1] for row in rows] == [turn("assistant", "42", reasoning_content="Six sevens make 42.")] * 3
    assert not notes


@pytest.mark.parametrize("name", ["turn_flags", "trl_pc"])
def test_turns_that_are_not_trained(read, name):
    rows, notes = read(name, "conversations")
    assert {tuple(one.get("weight", 1) for one in row.messages) for row in rows} == {(1, 0, 1, 1)}
    assert not notes


@pytest.mark.parametrize("flag", [{"train": False}, {"masked": True}, {"trainable": "false"}, {"loss_mask": 0}])
def test_more_spellings_of_that(source_of, flag):
    (row,) = source_of([{"messages": [HI, NO | flag, HI, HELLO]}])
    assert row.messages[1] == NO | {"weight": 0}


def test_a_bad_example_is_no_target(read):
    rows, notes = read("kto", "conversations")
    assert [row.answer for row in rows] == ["Hello!"]
    assert "kto.jsonl:1: 1 row(s) have label: false, and are left out" in notes
    assert len(read("kto")[0]) == 2


def test_sft_takes_the_solution_and_rl_the_answer(read):
    assert read("openmath", "conversations")[0][0].messages[1]["content"] == r"Six sevens make \boxed{42}"
    assert read("openmath", "prompts")[0][0].answer == "42"


def test_a_rows_own_arguments_and_prefill(read):
    assert [row.chat_template_kwargs for row in read("row_kwargs", "prompts")[0]] == [{"enable_thinking": False}] * 2
    (row,), _ = read("verl_prefill", "prompts")
    assert (row.prompt, row.answer) == ([turn("user", "What is 6*7?")], "42")
    assert row.prefill == "Let me work it out.\n<think>"


def test_a_mapping_of_answers(read):
    from tp.rewards.references import accepted_answers

    (row,), _ = read("verl_target", "prompts")
    assert accepted_answers(tp.Completion("", answer=row.answer)) == ["Oslo", "Christiania"]


def test_a_transcript_as_the_prompt(read):
    (row,), _ = read("hh_prompt", "pairs")
    assert (row.messages, row.rejected) == ([HI, HELLO, turn("user", "Tide?")], [NO])


@pytest.mark.parametrize(
    ("template", "prompt", "note"),
    [
        (None, "Which is a fish?", "have 'choices', which the model does not see"),
        ("{}\n{choices}", "Which is a fish?\nOak\nCod\nOwl", ""),
        (r"{Question} B. {choices.1} \text{choices}", r"Which is a fish? B. Cod \text{choices}", ""),
        ("{} {choices.0} as {answer}", "Which is a fish? Oak as {answer}", "have their reference in answer"),
        ("{} {choises}", "Which is a fish? {choises}", "have no column choises"),
        ("{choices.0}", "Oak", "have a column 'question', which the template leaves out"),
    ],
)
def test_a_template_names_columns(read, template, prompt, note):
    (row,), notes = read("mcq", "prompts", prompt_template=template)
    assert row.prompt[0]["content"] == prompt
    assert note in notes and bool(note) == bool(notes)


def test_a_template_may_make_the_whole_prompt(source_of):
    rows = [{"premise": "P", "hypothesis": "H", "label": "yes"}]
    (row,) = source_of(rows, need="prompts", prompt_template="{premise}, so {hypothesis}?")
    assert (row.prompt, row.answer) == ([turn("user", "P, so H?")], "yes")


@pytest.mark.parametrize(
    ("name", "note"),
    [("total-row", "total-row.csv:5: the last row, 'Total'"), ("decimal-comma", "1 cell(s) such as '4,5'")],
)
def test_a_spreadsheets_habits(read, name, note):
    assert note in read(name, "prompts")[1]


@pytest.mark.parametrize(
    ("more", "note"),
    [
        ({"sample_weight": 0.5}, "tp weighs all rows alike"),
        ({"rationale": "A long account of why."}, "have 'rationale', which is not learned"),
        ({"is_correct": False}, "learned all the same"),
        ({"messages": [HI, HELLO | {"weight": 0.5}]}, "a turn with 'weight'"),
        ({"messages": [HI, HELLO | {"train_detail": [1]}]}, "a turn with 'train_detail'"),
    ],
)
def test_a_field_that_is_not_followed_is_counted_once(source_of, more, note):
    list(source := source_of([{"messages": [HI, HELLO]} | more] * 3, need="conversations"))
    (said,) = source.notes
    assert "rows.jsonl:1: 3 row(s)" in said and note in said


@pytest.mark.parametrize(("which", "last"), [("earlier_turns", "<think>y</think>\n\nHello"), ("all", "Hello")])
def test_dropping_reasoning(source_of, which, last):
    messages = [HI, NO | {"thinking": "x"}, HI, turn("assistant", "<think>y</think>\n\nHello")]
    (row,) = source_of([{"messages": messages}], drop_reasoning=which)
    assert row.messages == [HI, NO, HI, turn("assistant", last)]


def test_a_plugins_layout(source_of, monkeypatch):
    layout = tp.DataLayout(name="ticket", columns=("ask", "fix"), convert=lambda row: {"prompt": row["ask"].strip()})
    monkeypatch.setattr(source_module, "components", lambda kind: {"ticket": layout})
    assert [row.prompt for row in source_of([{"ask": "Hi ", "fix": ""}])] == [[HI]]
    with pytest.raises(InputError, match=r"rows\.jsonl:1: in the layout ticket: AttributeError"):
        list(source_of([{"ask": 1, "fix": ""}]))


@pytest.mark.slow
def test_a_folder_from_save_to_disk(tmp_path, here):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_list([{"question": name, "answer": "A"}]) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "set")
    (tmp_path / "set/train/cache-1.arrow").write_bytes(b"")

    def prompts(**settings):
        return [row.prompt[0]["content"] for row in Source(SourceConfig(**settings), here, "prompts")]

    assert prompts(data_path="set") == prompts(data_path="set/train") == ["train"]
    assert prompts(data_path="set", split="test") == ["test"]
    with pytest.raises(InputError, match="has no split validation"):
        prompts(data_path="set", split="validation")


def asked(rows):
    return Counter(row.prompt[0]["content"] for row in rows)


def test_rows_are_held_out_by_prompt_whatever_the_seed(cases, here):
    config = PromptData(train={"data_path": str(cases / "repeated.jsonl")}, holdout=0.1)
    first, second = (open_data(config, here, seed=seed) for seed in (1, 2))
    assert not asked(first.train).keys() & asked(first.validation).keys()
    assert len(first.train) + len(first.validation) == 200 and len(first.validation) >= 20
    assert (list(first.validation), first.notes) == (list(second.validation), ())
    by_row = open_data(config.model_copy(update={"split_by": "row"}), here, seed=1)
    assert by_row.notes[0].startswith("20 of the 20 validation rows have a prompt that is also trained on")


def test_a_prompt_that_one_source_holds_out_is_not_trained_in_another(save_rows, here):
    file = save_rows([{"prompt": f"Q{number}"} for number in range(50)])
    splits = open_data(
        PromptData(train=[{"data_path": file, "split_validation_size": 5}, {"data_path": file}]), here, seed=0
    )
    assert (len(splits.train), len(splits.validation)) == (90, 5)
    assert not asked(splits.train).keys() & asked(splits.validation).keys()


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("repeated", "585f41e168a6b572"),
        ("kto", "36ebeef0bb7f7050"),
        ("turn_flags", "28856b7ed598f1ec"),
        ("trl_pc", "c914a51b47f5b786"),
        ("reasoning_field", "7db5fa2b4a2250a5"),
        ("openmath", "b882e9268b58c12e"),
        ("hermes", "a83b6ef9e12a8f6e"),
        ("double_args", "95afa3ef8d3ccdc1"),
        ("swift_dpo", "7adf80fc601b3dc5"),
        ("row_kwargs", "de71ec2b1a1baf86"),
        ("hh_prompt", "1d7161cb2c27701e"),
    ],
)
def test_an_older_run_keeps_its_rows_and_its_split(cases, here, name, fingerprint):
    """The fingerprints are those that tp 0.1.0 gives."""
    train = {"data_path": str(cases / f"{name}.jsonl")}
    config = ConversationData(train=train, holdout=0.1, split_by="row")
    assert open_data(config, replace(here, _reader=1), seed=42).train.fingerprint == fingerprint


def test_skimming_counts_all_rows_and_reads_the_unusual_ones(save_rows, here, monkeypatch):
    monkeypatch.setattr("tp.data.skimming._FIRST_ROWS", 10)
    rows = [{"messages": [turn("user", f"Q{number}"), HELLO]} for number in range(500)]
    rows[400]["messages"] = [HI, HELLO | {"thinking": "x"}]
    validation = {"data_path": save_rows(rows[300:303], "validation.jsonl")}
    splits = skim_data(ConversationData(train={"data_path": save_rows(rows)}, validation=validation), here, seed=0)
    assert (len(splits.train), splits.epoch_rows, splits.is_whole) == (14, 500, False)
    assert any(row.origin.endswith(":401") for row in splits.kinds)
    assert splits.notes[0].startswith("3 of the 3 validation rows")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.csv", "question,answer\n"),
        ("a.csv", 'question\n"'),
        ("a.jsonl", '{"prompt": "'),
        ("a.json", '[{"prompt": "'),
    ],
)
def test_a_row_over_the_limit_is_refused(tmp_path, here, name, start):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * 600)
    with pytest.raises(InputError, match=rf"{name}\.gz:\d: a row has over 64 million characters"):
        list(Source(SourceConfig(data_path=f"{name}.gz"), here, None))


def test_a_table_over_the_limit_is_refused(source_of):
    def table(columns):
        return ",".join(["prompt", *map(str, range(1, columns))]) + "\n" + ",".join("1" * columns)

    assert len(list(source_of(table(MOST_COLUMNS), "a.csv"))) == 1
    with pytest.raises(InputError, match=r"a\.csv:1: has 20,000 columns, and tp reads 16,384"):
        list(source_of(table(20_000), "a.csv"))


@pytest.mark.parametrize(
    ("row", "settings", "note"),
    [
        ({"text": "Write a function.", "code": "def f(): ..."}, {}, "have 'code', which is not learned"),
        ({"Body": "Tom has 5.", "Question": "How many?", "Answer": 5}, {}, "have 'Body', which the model does not see"),
        ({"messages": [HI, HELLO], "better": "Hey"}, {"output_key": "better"}, "is learned in place of better"),
        ({"messages": [HI, HELLO | {"function_calls": "f()"}]}, {}, "write calls under tool_calls"),
    ],
)
def test_a_part_of_the_task_that_is_not_learned(source_of, row, settings, note):
    list(source := source_of([row], need="conversations", **settings))
    (said,) = source.notes
    assert note in said
