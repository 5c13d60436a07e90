"""lm-eval's tasks that run code, and its libraries on a node that is offline."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.results.test_results import queued, run_task  # noqa: F401
from tests.support.jobs import SUMS, write_rows
from tp.node.placement import reserve_port
from tp.runs.metrics import read_metrics

pytestmark = pytest.mark.slow
# As humaneval's, it refuses to be imported without the consent that the metric code_eval asks for.
METRIC = """
import os
assert os.environ["HF_ALLOW_CODE_EVAL"] == "1"

def passed(doc, results):
    return {"passed": 1.0}
"""
TASK = """
task: programs
unsafe_code: true
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
output_type: generate_until
generation_kwargs: {{until: [x], max_gen_toks: 2}}
doc_to_text: question
doc_to_target: answer
process_results: !function metric.passed
metric_list: [{{metric: passed, aggregation: mean, higher_is_better: true}}]
"""
OFFLINE = """
import json, datasets
from huggingface_hub import constants
from tp.results.offline import use_cache_if_offline
said = use_cache_if_offline()
import evaluate.config
flags = constants.is_offline_mode(), datasets.config.HF_HUB_OFFLINE, evaluate.config.HF_EVALUATE_OFFLINE
print(json.dumps([said, *flags]))
"""


def test_a_code_task_runs_only_with_the_flag(lab, tp, queued, ranks, tiny_model, monkeypatch):  # noqa: F811
    monkeypatch.setattr(os, "environ", {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": f"{lab.root}/cache"})
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("metric.py").write_text(METRIC)
    Path("programs.yaml").write_text(TASK.format(rows=write_rows(lab.root / "sums.jsonl", SUMS)["data_path"]))
    command = ("eval", tiny_model, "--profile", "local", "--tasks", "programs.yaml", "--limit", "2")
    code, _, err = tp(*command)
    assert code == 2 and "runs code that the model writes" in err and "--run-code" in err
    folder = queued(*command, "--run-code")
    del os.environ["HF_ALLOW_CODE_EVAL"]  # a node does not inherit it
    ranks(1, run_task, folder)
    assert read_metrics(folder)[-1]["eval/programs/passed"] == 1


def test_lm_evals_own_code_tasks_are_found_also_in_groups_and_tags(tmp_path):
    import lm_eval.tasks

    from tp.results.code_tasks import runs_code

    (tmp_path / "mixed.yaml").write_text("group: mixed\ntask: [gsm8k, {task: mbpp, num_fewshot: 1}]")
    (tmp_path / "tagged.yaml").write_text("task: tagged\ntag: some\nunsafe_code: true")
    folders = [Path(lm_eval.tasks.__file__).with_name(name) for name in ("humaneval", "mbpp", "gsm8k")]
    index = lm_eval.tasks.TaskManager(include_path=[*folders, tmp_path], include_defaults=False).task_index
    names = ["humaneval", "humaneval_plus", "mixed", "some", "gsm8k", "math_word_problems"]
    assert [name for name in names if runs_code(name, index)] == names[:4]


def test_a_node_that_cannot_reach_the_hub_tells_all_libraries():
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_OFFLINE")}
    with reserve_port("127.0.0.1") as closed:
        env = inherited | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        assert json.loads(subprocess.check_output([sys.executable, "-c", OFFLINE], env=env)) == [True] * 4


def test_one_that_can_stays_online(endpoint, monkeypatch):
    from tp.results.offline import use_cache_if_offline

    monkeypatch.setattr(os, "environ", {"no_proxy": "127.0.0.1"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint.url)
    assert not use_cache_if_offline()
