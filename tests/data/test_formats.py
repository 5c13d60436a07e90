"""The styles of row that are recognised, and the settings for the others."""

import json

import pytest

from tp.errors import InputError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, B, S = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B"), turn("system", "S")
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}


@pytest.mark.parametrize(
    ("style", "row"),
    [
        ("messages", {"messages": [Q, A]}),
        ("messages", {"messages": json.dumps([Q, A])}),
        ("messages", {"messages": repr([Q, A])}),
        ("messages", {"messages": [turn("User", [{"type": "text", "text": "Q"}]), A]}),
        ("messages", {"messages": [Q], "answer": "A"}),
        ("sharegpt", {"conversations": [HUMAN, GPT]}),
        ("alpaca", {"instruction": "Q", "input": "", "output": "A"}),
        ("prompt/completion", {"prompt": "Q", "completion": "A"}),
        ("prompt/completion", {"prompt": [Q], "completion": [A]}),
        ("prompt/completion", {"input": "Q", "output": "A"}),
        ("question/answer", {"question": "Q", "answer": "A"}),
    ],
)
def test_conversations(source_of, style, row):
    (example,) = source = source_of([row], need="conversations")
    assert (example.messages, example.prompt, example.answer, example.extra) == ([Q, A], [Q], "A", {})
    assert source.formats == {style: 1}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"question": "Q", "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "output": "C", "chosen": "A", "rejected": "B"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"messages": [Q], "chosen": A, "rejected": B},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "B"}},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
    ],
)
@pytest.mark.parametrize("need", ["pairs", None])
def test_pairs(source_of, row, need):
    (example,) = source_of([row], need=need)
    assert (example.messages, example.chosen, example.rejected) == ([Q], [A], [B])


def test_a_line_may_be_a_bare_list_of_messages(source_of):
    assert [row.messages for row in source_of([[Q, A], [Q, B]])] == [[Q, A], [Q, B]]


def test_sft_learns_the_output_or_else_the_chosen_response(source_of):
    pair = {"instruction": "Q", "chosen": "B", "rejected": "C"}
    rows = source_of([pair | {"output": "A"}, pair], need="conversations")
    assert [row.messages for row in rows] == [[Q, A], [Q, B]]


def test_alpaca_with_input_system_and_history(source_of):
    row = {"instruction": "Do", "input": "this", "output": "B", "system": "S", "history": [["Q", "A"]]}
    assert next(iter(source_of([row]))).messages == [S, Q, A, turn("user", "Do\n\nthis"), B]


def test_tool_calls_read_alike_in_each_spelling(source_of):
    tool, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": 1}}
    openai = turn("assistant", None, tool_calls=[{"type": "function", "function": call | {"arguments": '{"a": 1}'}}])
    sharegpt = [HUMAN, {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "1"}, GPT]
    rows = [
        {"messages": [Q, openai, turn("tool", 1), A], "tools": [{"type": "function", "function": tool}]},
        {"conversations": sharegpt, "tools": json.dumps([tool])},
    ]
    first, second = source_of(rows)
    assert first == second
    assert first.messages[1] == turn("assistant", "", tool_calls=[{"type": "function", "function": call}])
    assert first.tools == rows[0]["tools"]


@pytest.mark.parametrize(("given", "text"), [(0, "0"), (100.0, "100"), (1e-7, "0.0000001"), (10**30, str(10**30))])
def test_a_numeric_answer_is_text(source_of, given, text):
    assert next(iter(source_of([{"question": "Q", "answer": given}]))).answer == text


def test_a_solution_is_the_reply_and_the_answer_is_the_reference(source_of):
    (example,) = source_of([{"problem": "Q", "solution": "A", "answer": 4, "level": 5}])
    assert (example.messages, example.answer, example.extra) == ([Q, A], "4", {"solution": "A", "level": 5})


def test_the_answer_in_verls_files(source_of):
    (example,) = source_of([{"prompt": [Q], "reward_model": {"ground_truth": "4"}}], need="prompts")
    assert (example.prompt, example.answer) == ([Q], "4")


def test_other_columns_can_be_mapped(source_of):
    (example,) = source_of("Titel\nFrage;Lösung;prompt\nQ;A;x\n", "a.csv", input_key="Frage", output_key="Lösung")
    assert (example.messages, example.answer, example.extra) == ([Q, A], "A", {"prompt": "x"})
    row = {"ask": {"text": ["Q"]}, "good": "A", "bad": "B"}
    (example,) = source_of([row], need="pairs", prompt_key="ask.text.0", chosen_key="good", rejected_key="bad")
    assert (example.messages, example.chosen, example.rejected) == ([Q], [A], [B])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Solve: {}", "Solve: {x}"),
        (r"{} Answer in \boxed{}.", r"{x} Answer in \boxed{}."),
        (r"Use \boxed{{}}: {}", r"Use \boxed{}: {x}"),
        ('{} as {"a": {"b": 1}}, $\\frac{1}{2}$', '{x} as {"a": {"b": 1}}, $\\frac{1}{2}$'),
    ],
)
def test_the_prompt_template(source_of, template, expected):
    (example,) = source_of([{"messages": [turn("user", "{x}"), A, Q]}], prompt_template=template)
    assert example.messages == [turn("user", expected), A, Q]


def test_the_system_prompt_is_for_rows_without_one(source_of, save_rows):
    own = turn("system", "own")
    rows = source_of([{"messages": [Q]}, {"messages": [own, Q]}], system_prompt_file=save_rows("\ufeffS\r\n", "s.txt"))
    assert [row.messages for row in rows] == [[S, Q], [own, Q]]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "Q", "question": "R"}, {}, "both 'prompt' and 'question' could be the prompt.*input_key"),
        ({"question": "Q"}, {"input_key": "questoin"}, "no column 'questoin'.*did you mean 'question'"),
        ({"messages": [Q, turn("narrator", "x")]}, {}, "message 2 of messages has the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, {}, "message 1 of messages has no content"),
        ({"messages": [A]}, {}, "has no prompt"),
        ({"messages": [Q]}, {"need": "conversations"}, "has no reply"),
        ({"messages": [turn("user", [{"type": "image"}])]}, {"need": "prompts"}, "has an image"),
        ({"prompt": "Q", "completion": "A"}, {"need": "pairs"}, "has no column chosen"),
        ({"chosen": "A", "rejected": "B"}, {}, "has chosen and rejected but no prompt"),
        ({"chosen": [Q, A], "rejected": [turn("user", "R"), B]}, {}, "answer different prompts"),
    ],
)
def test_a_row_that_does_not_fit(source_of, row, settings, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl:1: .*{message}"):
        list(source_of([row], **settings))


@pytest.mark.field
def test_public_sets(field_data, source_of):
    assert len(list(source_of((field_data / "gsm8k/test.jsonl").read_bytes(), need="prompts"))) == 1319
    source = source_of((field_data / "instructions/instruction-data-with-preference.json").read_bytes(), "a.json")
    assert len(list(source)) == source.formats["alpaca pairs"] == 1100
    assert "6 row(s) have a chosen response that equals" in source.notes[0]
