"""What tp 0.1.0 wrote into queued scripts, and what its plugins import, still works."""

import subprocess
from pkgutil import resolve_name

import pytest

from tp.runs.run import Run

PLUGINS_IMPORT = {
    "tp.config.common": ["with_common_keys"],
    "tp.data.config": ["PromptData", "SourceConfig", "TokenizerConfig"],
    "tp.data.files": ["read_rows"],
    "tp.data.rows": ["as_text", "column_name"],
    "tp.data.source": ["Source"],
    "tp.data.splits": ["open_data"],
    "tp.errors": ["Interrupted", "JobError", "suggest"],
    "tp.launch.keeper": ["kept"],
    "tp.plan.hub": ["fetch_model", "fetch_tokenizer", "local_folder"],
    "tp.rewards.config": ["RewardConfig", "ScoringConfig"],
    "tp.rewards.scorer": ["Scorer"],
    "tp.runs.checkpoints": ["Checkpoints"],
    "tp.runs.compare": ["flatten"],
    "tp.runs.relay": ["Metrics", "Relay"],
}


@pytest.mark.parametrize("path", [f"{module}:{name}" for module, names in PLUGINS_IMPORT.items() for name in names])
def test_what_the_released_plugins_import_is_there(path):
    assert callable(resolve_name(path))


@pytest.mark.slow
def test_a_script_with_the_released_names_runs(toy):
    run = toy.submit("local:2", "--wait")
    script = (run.dir / "job.sbatch").read_text()
    assert script.count("-m tp.node.") == 2
    for record in ("history.json", "metrics.jsonl"):
        (run.dir / record).unlink()
    subprocess.run(["rm", "-r", run.dir / "attempts", run.dir / "checkpoints"], check=True)

    subprocess.run(["bash", "-c", script.replace("-m tp.node.", "-m tp.launch.")], check=True, timeout=120)
    assert [attempt.outcome for attempt in Run(run.dir).history().attempts] == ["completed"]
    assert toy.weights(run) == [(1, 1), (2, 2), (3, 3)]
