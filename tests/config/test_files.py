"""Config files as people save them."""

import pytest

from tp.config.reader import load
from tp.config.schema import Section, setting
from tp.errors import InputError

TEXT = "defaults: ../../configs/base/grpo_math_1B.yaml\nproject: größe\ngrpo:\n  seed: 7\n"


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(": 7", ":\t7\t# a tab").encode(),
        f"---\n{TEXT}...\n".encode(),
        f"{TEXT}---\n".encode(),
        TEXT.replace("  seed: 7", "  <<: {seed: &n 7, val_period: 1}\n  val_period: *n").encode(),
    ],
    ids=lambda content: str(len(content)),
)
def test_saved_forms_read_alike(tp, experiment, content):
    experiment().config_file.write_bytes(content)
    config = tp("config", "x", "--json").json()
    assert (config["project"], config["grpo"]["seed"]) == ("größe", 7)


def laughs():
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    return "\n".join(lines + [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)])


def deep_aliases():
    return "\n".join(["a0: &a0 [x]"] + [f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 100)])


REFUSED = {
    "tab": ("grpo:\n\tseed: 1\n", "config.yaml:2: a tab in the indentation"),
    "tab after spaces": ("grpo:\n  seed: 1\n\tval_period: 1\n", "config.yaml:3: a tab in the indentation"),
    "non-breaking": ("grpo:\n\xa0\xa0seed: 1\n", "config.yaml:2: indented with non-breaking spaces"),
    "latin-1": (TEXT.encode("latin-1"), "config.yaml:2: this is not UTF-8 text; save the file as UTF-8"),
    "control": ("project: a\ngrpo: \x1b[0m\n", r"config.yaml:2: a control character \x1b"),
    "twice": ("grpo:\n  seed: 1\n  seed: 2\n", "config.yaml:3: duplicate key seed, first on line 2"),
    "list": ("- grpo\n", "config.yaml:1: a config is a mapping"),
    "no space": ("seed:1\n", "a space after the colon"),
    "open quote": ('project: a\nx: "b\n\n\ny: 1\n', "config.yaml:2: invalid YAML"),
    "two documents": ("project: a\n---\nproject: b\n", "config.yaml:3: a second YAML document"),
    "conflict": ("grpo:\n<<<<<<< HEAD\n  seed: 1\n=======\n", "config.yaml:2: a git conflict marker"),
    "space after a key": ("project:\xa0a\ngrpo: {}\n", "config.yaml:1: a non-breaking space"),
    "French above": ("project: 'note:\xa0a'\n```\n", "config.yaml:2: a Markdown code fence"),
    "LaTeX": ('project: "\\sqrt{2}"\n', "in single quotes"),
    "fence": ("```yaml\nproject: a\n```\n", "config.yaml:1: a Markdown code fence"),
    "flow reference": ("grpo: {seed: ${a}}\n", "put quotes around ${...}"),
    "python tag": ("project: !!python/name:os.getcwd\n", "config.yaml:1: the tag"),
    "own alias": ("a: &a [*a]\n", "config.yaml:1: *a names no finished &anchor"),
    "large": ("# " + "x" * 1_100_000, "larger than 1 MB"),
    "deep": ("a: " + "[" * 100_000, "nesting deeper than 64"),
    "deep by aliases": (deep_aliases(), "nesting deeper than 64"),
    "explosion": (laughs(), "once aliases are expanded"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_cause_is_named(tp, experiment, case):
    content, message = REFUSED[case]
    experiment().config_file.write_bytes(content if isinstance(content, bytes) else content.encode())
    code, out, err = tp("validate", "x")
    assert (code, out, len(err.splitlines())) == (2, "", 1), err
    assert message in err


def test_an_empty_file_is_enough_with_the_flags(tp, experiment, lab):
    experiment().config_file.write_text("")
    assert "policy.model_name is required; set it, or pass --model" in tp("validate", "x").err
    (lab.root / "rows.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')
    assert tp("validate", "x", "--model", "Qwen/Qwen3-8B", "--train-data", "rows.jsonl") == (0, "", "")


@pytest.mark.parametrize("text", ["no", "010", "12345e6", "12:00:00", "1.10", "2025-01-01", "0x1F", "True"])
def test_text_stays_as_typed(tp, experiment, text):
    experiment(f"project: {text}\npolicy: {{generation: {{stop_strings: [{text}]}}}}")
    config = tp("config", "x", "--json", "-s", f"checkpointing.metric_name={text}").json()
    assert config["project"] == config["checkpointing"]["metric_name"] == text
    assert config["policy"]["generation"]["stop_strings"] == [text]


@pytest.mark.parametrize("text", ["2e-5", "2E-5", "2.0e-05", ".00002", "'2e-5'"])
def test_exponents_are_floats(tp, experiment, text):
    experiment(f"policy: {{optimizer: {{kwargs: {{lr: {text}}}}}}}")
    config = tp("config", "x", "--json", "-s", f"policy.optimizer.kwargs.eps={text}").json()
    assert config["policy"]["optimizer"]["kwargs"]["lr"] == config["policy"]["optimizer"]["kwargs"]["eps"] == 2e-5


@pytest.mark.parametrize(("text", "number"), [("1e3", 1000), ("1_000", 1000), ("010", 10)])
def test_whole_numbers(tp, experiment, text, number):
    experiment(f"grpo: {{max_num_steps: {text}}}")
    steps = tp("config", "x", "--json").json()["grpo"]["max_num_steps"]
    assert (steps, type(steps)) == (number, int)


class Queue(Section):
    time: str = setting("1h", "A limit.")
    nodes: int = setting(1, "A count.", ge=1)


def test_a_file_that_stands_alone(tmp_path):
    (file := tmp_path / "queue.yaml").write_text("time: 12:00:00\n")
    assert load(file, Queue) == Queue(time="12:00:00")
    file.write_text("tmie: 1h\nnodes: 0\n")
    with pytest.raises(InputError, match=r"queue.yaml:1: unknown key tmie; did you mean time\?\n.*queue.yaml:2: nodes"):
        load(file, Queue)
