"""`make gpu-check` in miniature, so that it works on the day that a GPU is there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
# Each GPU test still runs, for a family or two. tests/trainer and tests/inference have every family on a CPU.
REPEATS = (
    "llama or qwen2 or mistral or olmo3 or glm4 or deepseek or gemma4 or qwen3_5_moe"
    " or (test_runs.py and (qwen3_moe or qwen3_5)) or (bfloat16_matches and True and not gpt_oss)"
)


def check(tmp_path, *arguments):
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        "--miniature",
        "--report",
        tmp_path / "report.md",
        *arguments,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    return done.returncode, report, re.findall(r"^\| (\w+) \| ([a-z ]+) \| \d+ \|$", report, re.M)


def test_every_part_passes_and_is_reported(tmp_path):
    code, report, results = check(tmp_path, "--seconds", "1800", "-k", f"not ({REPEATS})")
    assert results == [(part, "passed") for part in ("steps", "tests", "ranks", "trl")], report
    assert code == 0
    assert re.findall(r"^\| (\d) \|", report, re.M) == ["1", "2", "3"]
    assert "\n8 passed.\n" in report
    assert re.search(r"tp is \*\*[\d.]+ times\*\* as fast as TRL", report)


def test_it_goes_on_after_a_failure(tmp_path):
    code, report, results = check(tmp_path, "ranks", "tests", "-k", "(")
    assert (code, results) == (1, [("tests", "failed"), ("ranks", "failed")])
    assert "Wrong expression" in report


def test_a_part_ends_when_its_time_is_up(tmp_path):
    code, _, results = check(tmp_path, "steps", "--seconds", "7")
    assert (code, results) == (1, [("steps", "out of time")])
