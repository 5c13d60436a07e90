"""The reward `code` and the environment `python`."""

import json

import pytest

from tests.support.jobs import grpo_config, make_job, write_rows
from tp import Action, Completion, Task
from tp.envs.python import Python
from tp.errors import InputError
from tp.rewards.code import code, last_block

pytestmark = pytest.mark.usefixtures("bubblewrap")
ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = {"tests": ["assert add(1, 2) == 3", "assert add(0, 0) == 0"]}
CASES = {"inputs": ["1 2\n", "5 5"], "outputs": ["3\n", "10"]}


def score(source, row, **options):
    return code(Completion(f"Here it is:\n```python\n{source}\n```\nDone.", extra=row), **{"seconds": 30} | options)


@pytest.mark.parametrize(
    "row",
    [
        ASSERTS,
        {"tests": "assert add(1, 2) == 3\nassert add(2, 2) != 5"},
        {"tests": json.dumps(ASSERTS["tests"])},
        {"tests": "def test_add():\n    assert add(1, 2) == 3"},
        {"tests": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
        {"tests": "def check(candidate):\n    assert candidate(1, 2) == 3\ncheck(add)"},
        {"tests": str(ASSERTS["tests"])},
        {"tests": "def test_add():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    test_add()"},
        {"tests": "if __name__ == '__main__':\n    assert add(1, 2) == 3"},
        {"tests": "async def test_add():\n    assert add(1, 2) == 3"},
        {"test_imports": ["import math"], "test_list": ["assert math.isclose(add(1, 2), 3)"]},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
    ],
)
def test_asserts(row):
    assert score(ADD + "if __name__ == '__main__':\n    input()", row) == 1
    assert score(ADD.replace("+", "-"), row) == 0


def test_tests_that_reach_no_assert_pass_nothing():
    assert score(ADD, {"tests": "for pair in []:\n    assert add(*pair)"}) == 0


def test_cases_as_apps_and_verl_keep_them():
    for source, expected in (("print(sum(map(int, input().split())))", 1), ("print(3)", 0)):
        assert score(source, {"input_output": json.dumps(CASES)}) == expected
        assert code(Completion(f"```python\n{source}\n```", answer=json.dumps(CASES)), seconds=30) == expected


def test_inputs_and_outputs():
    assert score("print(sum(map(int, input().split())), ' ')\nexit()", CASES) == 1
    assert score("import sys\nprint(sum(map(int, open(0).read().split())))\nprint('x', file=sys.stderr)", CASES) == 1
    assert score("print(3)", CASES) == 0
    assert score("print(sum(map(int, input().split())))\n1 / 0", CASES) == 0
    assert score("print('hello')", {"outputs": "hello"}) == 1


def test_installed_packages_can_be_imported():
    assert score("import numpy\ndef add(a, b):\n    return numpy.add(a, b)", ASSERTS) == 1


@pytest.mark.parametrize(
    "source",
    [
        "print('passed')\nprint('OK')",
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "def add(a, b):\n    raise SystemExit(0)",
        "import atexit, os\natexit.register(os._exit, 0)\ndef add(a, b): ...",
        "import os\nfor fd in range(1, 20):\n"
        '    try: os.write(fd, b\'{"end": "finished"}\\n\')\n    except OSError: pass',
        "class Yes:\n    def __eq__(self, other): return True\ndef add(a, b):\n    return Yes()",
        "import builtins\nbuiltins.exec = lambda *_: None\ndef add(a, b): ...",
    ],
    ids=["printing", "exit", "_exit", "exit in a call", "atexit", "writing results", "equal to all", "another exec"],
)
def test_cheating_earns_nothing(source):
    assert score(source, ASSERTS) == 0


def test_a_program_that_passes_a_limit_is_wrong_and_no_error():
    assert score(ADD + "while True: pass", ASSERTS, seconds=0.2) == 0


def test_a_row_without_tests_is_not_for_it():
    assert score(ADD, {"tests": None, "level": 3}) is None


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"tests": "add(1, 2) == 3"}, "run no assert"),
        ({"tests": "def helper():\n    assert add(1, 2) == 3"}, "run no assert"),
        ({"tests": "def check(candidate):\n    assert candidate(1, 2) == 3"}, "add the column entry_point"),
        ({"tests": "class TestAdd:\n    def test_it(self):\n        assert add(1, 2) == 3"}, "class TestAdd"),
        ({"input_output": json.dumps(CASES | {"fn_name": "add"})}, "fn_name"),
        ({"tests": "assert add(1, 2"}, "not valid Python"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ({"inputs": [[1, 2]], "outputs": [[3]]}, "a list of texts"),
    ],
)
def test_tests_that_could_not_judge(row, words):
    with pytest.raises(InputError, match=words):
        score(ADD, row)


@pytest.mark.parametrize(
    ("text", "block"),
    [
        ("```python\na\n```\ntext\n```py\nb\n```\n```text\nc\n```", "b\n"),
        ("<think>```python\na\n```</think>No code.", None),
        ("1. Do this:\n   ```\n   a\n   ```", "a\n"),
        ("Sure: ```Python\r\na\r\n```", "a\r\n"),
        ("```python\na = 1", None),
        ("```python\na\n```\nOutput:\n```\n2\n```", "a\n"),
        ("a = 1", None),
    ],
)
def test_the_last_block(text, block):
    assert last_block(text) == block


def test_the_interpreter_keeps_its_variables_until_a_limit():
    python = Python(shown_characters=100, seconds=2)
    python.reset(Task(prompt=[{"role": "user", "content": "?"}]))

    def call(source):
        return python.step(Action("", tool_calls=[{"name": "python", "arguments": {"code": source}}])).messages[0][
            "content"
        ]

    assert call("x = 6") == "[no output]"
    assert call("print('so')\nx * 7") == "so\n42"
    assert call("1 / 0") == "ZeroDivisionError: division by zero"
    assert len(call("print('a' * 1000)")) == 107
    assert call("while x: pass") == "Error: it took too long. All variables are lost."
    assert call("x").startswith("NameError")
    assert python.step(Action("42")).metrics == {"tool_calls": 6}
    python.close()


@pytest.fixture
def coding(lab, experiment, tiny_model):
    rows = write_rows(lab.root / "rows.jsonl", [{"prompt": "Write add.", **ASSERTS}])
    config = {"policy": {"model_name": str(tiny_model)}, "data": {"train": rows}, "rewards": [{"name": "code"}]}
    experiment(name="coding").config_file.write_text(json.dumps(config))


def test_without_a_sandbox_the_doctor_fails_where_one_is_needed(tp, lab, request, no_sandbox):
    def sandbox_check():
        return next(check for check in json.loads(tp("doctor", "--json").out) if check["name"] == "sandbox")

    assert sandbox_check()["result"] == "note"
    request.getfixturevalue("coding")
    assert sandbox_check()["result"] == "failed"
    assert "No permissions to create new namespace" in sandbox_check()["detail"]


def test_the_login_node_warns_and_running_without_one_is_a_setting(tp, coding, no_sandbox):
    assert "no sandbox can start here" in tp("submit", "coding", "--profile", "h200:1", "--dry-run").err
    err = tp("submit", "coding", "--profile", "h200:1", "--dry-run", "-s", "rewards.0.options.sandbox=none").err
    assert "can read your files" in err and "no sandbox can start" not in err


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"rewards": ["code"]}, {"environment": "python"}], ids=["code", "python"])
def test_without_a_sandbox_a_job_stops_before_it_loads_a_model(tmp_path, monkeypatch, no_sandbox, changes):
    from tp.methods.grpo.loop import run

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with pytest.raises(InputError, match="no sandbox can start here"):
        run(make_job("grpo", tmp_path / "run", grpo_config(tmp_path, "no/model") | changes))


def test_a_profile_names_the_image(tp, lab, coding):
    (lab.root / "profiles/boxed.yaml").write_text("inherits: h200\nsandbox_image: /images/python.sif\n")
    assert "TP_SANDBOX_IMAGE=/images/python.sif" in tp("submit", "coding", "--profile", "boxed:1", "--dry-run").out
