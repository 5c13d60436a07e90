"""A file as people save it reads as a clean one does, and a broken one names its file, row and cause."""

import gzip
import io
import json
import sys
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tp.data.source import Source
from tp.data.source_config import SourceConfig
from tp.errors import InputError

ROWS = [{"question": 'Café, "noir";\nhow much?', "answer": "3.5"}, {"question": "二 + 二?", "answer": "4"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = '"Café, ""noir"";\nhow much?",3.5\n二 + 二?,4\n'
CSV = "question,answer\n" + BODY


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


def pairs(source):
    return [{"question": row.prompt[0]["content"], "answer": row.answer, **row.extra} for row in source]


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "joined.jsonl": JSONL.replace("\n", "\n\n  \n\ufeff"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked-utf16.jsonl": JSONL.encode("utf-16-be"),
    "numbers.jsonl": JSONL.replace('"3.5"', "3.50").replace('"4"', "4.0"),
    "case.jsonl": JSONL.replace("question", "Question").replace("answer", "ANSWER"),
    "lines.json": JSONL,
    "list.jsonl": json.dumps(ROWS, indent=2),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "raw-newline.json": json.dumps(ROWS).replace("\\n", "\n"),
    "compact.json": json.dumps(ROWS),
    "list-of-lines.json": "[" + ",\n".join(map(json.dumps, ROWS)) + "]\n",
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "licence": "MIT"}, indent=1),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "secretly-packed.jsonl": gzip.compress(JSONL.encode()),
    "clean.csv": CSV,
    "excel.CSV": ("\ufeff" + CSV.replace("\n", "\r\n")).encode(),
    "title.csv": "Questions, with answers\n\n,\n Question , ANSWER \n" + BODY + ",\n\n",
    "semicolons.csv": 'sep=;\nquestion;answer\n"Café, ""noir"";\nhow much?";3.5\n二 + 二?;4\n',
    "unicode.txt": 'question\tanswer\n"Café, ""noir"";\nhow much?"\t3.5\n二 + 二?\t4\n'.encode("utf-16"),
    "pandas.csv": ',question,answer\n0,"Café, ""noir"";\nhow much?",3.5\n1,二 + 二?,4\n',
    "joined.csv": CSV + "question,answer\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_reads_as_a_clean_file(source_of, name):
    assert pairs(source_of(SAVED[name], name)) == ROWS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(source_of, pack):
    rows = [row | {"answer": float(row["answer"])} for row in ROWS]
    assert pairs(source_of(pack(parquet(rows)), "rows.parquet")) == ROWS


def test_parquet_gives_no_call_the_arguments_of_another(source_of):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": 2})]
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": calls}]}]
    assert list(source_of(parquet(rows), "rows.parquet")) == list(source_of(rows))


def test_parquet_without_its_reader_says_what_to_install(source_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="pip install pyarrow"):
        list(source_of(b"PAR1", "rows.parquet"))


def test_a_tsv_may_have_bare_quotes(source_of):
    assert pairs(source_of('question\tanswer\n"Hi" means?\thello\n', "a.tsv"))[0]["question"] == '"Hi" means?'


def test_a_legacy_encoding_is_named_and_never_guessed(source_of):
    content = "question,answer\na,b\nCafé?,4\n".encode("cp1252")
    with pytest.raises(InputError, match=r"a\.csv:3: is not UTF-8.*cp1252"):
        list(source_of(content, "a.csv"))
    assert pairs(source_of(content, "a.csv", encoding="cp1252"))[1]["question"] == "Café?"


def test_lines_that_are_not_rows_are_reported(source_of):
    list(source := source_of("My title\n" + CSV + "question,answer\n", "a.csv"))
    assert "1 line(s) above the header" in source.notes[0] and "1 repeat(s) of the header" in source.notes[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": "cut', r"a\.jsonl:4: is not valid JSON"),
        ("a.jsonl", JSONL + "7\n", r":3: is not a JSON object"),
        ("a.jsonl", JSONL + '{"question": "a", "question": "b"}', r":3: the key 'question' stands twice"),
        ("a.jsonl", JSONL + '{"question": "\\ud83d", "answer": 1}', r":3: has half of a character"),
        ("a.jsonl", JSONL + '{"question": "a", "anwser": 1}', r":3: has no 'answer'"),
        ("a.jsonl", JSONL + '{"question": "a", "answer": NaN}', r":3: answer is empty"),
        ("a.jsonl", JSONL + "[" * 100_000, r":3: is nested too deeply"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], r"a\.json:9: the file ends before its list is closed"),
        ("a.json", json.dumps(ROWS, indent=1).replace('"4"', "four"), r"a\.json:8 \(row 2\): is not valid JSON"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "more follows the list 'train'"),
        ("a.json", "<html>", r"a\.json:1: is not JSON"),
        ("a.csv", CSV + "1,000 + 1?,1001\n", r"a\.csv:5: has 3 cell\(s\) where the header has 2"),
        ("a.csv", CSV + '"open,1\nnext,2\n', r"a\.csv:5: a quoted cell is not closed"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "'answer' twice"),
        ("a.csv", "frage;antwort\na;b\n", r"\('frage', 'antwort'\).*input_key"),
        ("a.csv", "question,answer\n", "has no usable rows"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.jsonl", "", "has no usable rows"),
        ("a.jsonl", "version https://git-lfs.example/spec", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged or cut short"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_names_the_place_and_cause(source_of, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        list(source_of(content, name))
    assert "\n" not in str(caught.value)


def test_skipped_rows_are_counted_and_reported(source_of):
    source = source_of("{broken\n" + JSONL + '{"question": ""}\n', skip_bad_rows=True)
    assert pairs(source) == ROWS
    assert source.skipped == 2
    assert "rows.jsonl:1: is not valid JSON" in source.notes[0] and "skipped 2 of 4 rows" in source.notes[-1]


@pytest.mark.parametrize("path", ["set [1]", "set*/**/part*"])
def test_folders_and_globs_are_read_in_order_of_name(save_rows, here, path):
    save_rows(ROWS[1:], "set [1]/z/part2.jsonl")
    save_rows(ROWS[:1], "set [1]/part1.jsonl")
    for other in ("README.md", "dataset_info.json", "._part1.jsonl", ".ipynb_checkpoints/part1.jsonl"):
        save_rows("not data", f"set [1]/{other}")
    assert pairs(Source(SourceConfig(data_path=path), here, None)) == ROWS


def test_a_folder_with_train_and_test_files_is_pointed_out(save_rows, here):
    save_rows(ROWS, "set/train.jsonl")
    save_rows(ROWS, "set/test.jsonl")
    assert "test and train files as one set" in Source(SourceConfig(data_path="set"), here, None).notes[0]


def test_a_missing_file_suggests_its_neighbour(save_rows, here):
    save_rows(ROWS, "train.jsonl")
    with pytest.raises(InputError, match=r"did you mean train\.jsonl"):
        Source(SourceConfig(data_path="train.json"), here, None)


@pytest.mark.parametrize("shape", [json.dumps, lambda rows: json.dumps({"data": rows}, indent=1)], ids=["list", "data"])
def test_a_json_list_is_streamed(source_of, shape):
    rows = [{"question": f"é{i}" * 400, "answer": 10**i % 977 + 0.5, "ok": True} for i in range(1000)]
    source = source_of(text := shape(rows), "big.json")
    tracemalloc.start()
    try:
        assert all(row.prompt[0]["content"] == given["question"] for row, given in zip(source, rows, strict=True))
        assert tracemalloc.get_traced_memory()[1] < len(text) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [40_000, 200_000])
def test_rows_longer_than_the_buffer(source_of, size):
    rows = [{"question": "x" * size, "answer": "1"}] * 2
    assert pairs(source_of(rows)) == pairs(source_of(json.dumps(rows))) == rows
    assert pairs(source_of("question,answer\n" + f"{'x' * size},1\n" * 2, "a.csv")) == rows


_WORDS = "messages prompt instruction input output answer chosen rejected history tools system role content user "
_WORDS += "assistant tool_calls function name arguments type text from value function_call reward_model weight"
_WORD = st.sampled_from(_WORDS.split())
_VALUE = st.recursive(
    st.none() | st.booleans() | st.floats() | _WORD | st.sampled_from(["", "[", '[{"role": 1}]', "Human: a"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(_WORD, inner, max_size=3)
        | st.builds(
            lambda role, more: {"role": role, "content": "c"} | more, _WORD, st.dictionaries(_WORD, inner, max_size=2)
        )
    ),
    max_leaves=6,
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    row=st.dictionaries(_WORD, _VALUE, max_size=4), need=st.sampled_from([None, "prompts", "conversations", "pairs"])
)
def test_any_row_is_read_or_explained(source_of, row, need):
    try:
        (example,) = source_of([row], need=need)
    except InputError as error:
        assert "rows.jsonl:1: " in str(error)
    else:
        assert {turn["role"] for turn in example.messages} <= {"system", "user", "assistant", "tool"}
