"""Runs a method on ranks of the test's own, with no launcher."""

import io
import json
import os
from contextlib import redirect_stdout
from pkgutil import resolve_name

from tp.config.schema import Context
from tp.extend.registry import find_recipe
from tp.runs.job import Job

SUMS = [{"question": f"{a}+{b}?", "answer": str(a + b)} for a in range(4) for b in range(3)]
# Random responses almost never tie on this, so every group has something to learn.
VOWELS = """
def score(completion):
    return sum(letter in "aeiouAEIOU" for letter in completion.text) + sum(map(ord, completion.text)) % 97 / 970
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data_path": str(path)}


def merged(base, changes):
    shared = [key for key, value in changes.items() if isinstance(base.get(key), dict) and isinstance(value, dict)]
    nested = {key: merged(base[key], changes[key]) for key in shared if changes[key]}
    return base | changes | nested


def make_job(method, folder, config, **more):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    config = config and find_recipe(method).load_schema().model_validate(config)
    context = Context(folder.parent, folder.parent)
    return Job(config=config, context=context, dir=folder, rank=rank, local_rank=rank, world_size=size, **more)


def run_method(method, folder, config, **more):
    """What this rank logged, by step."""
    logged = {}
    listeners = [lambda step, metrics, _: logged.setdefault(step, {}).update(metrics)]
    resolve_name(find_recipe(method).run)(make_job(method, folder, config, listeners=listeners, **more))
    return logged


def with_its_log(*arguments):
    """As `run_method`, and what this rank printed."""
    with redirect_stdout(log := io.StringIO()):
        return run_method(*arguments), log.getvalue()


def grpo_config(folder, model, **changes):
    """For runs in subfolders of ``folder``, which stands in for their lab."""
    (folder / "common/rewards").mkdir(parents=True, exist_ok=True)
    (folder / "common/rewards/vowels.py").write_text(VOWELS)
    rows = write_rows(folder / "sums.jsonl", SUMS)
    config = {
        "policy": {
            "model_name": str(model),
            "max_total_sequence_length": 64,
            "generation": {"max_new_tokens": 10},
            "optimizer": {"kwargs": {"lr": 1e-3}},
        },
        "data": {"train": rows, "validation": rows},
        "rewards": [{"name": "common/rewards/vowels.py:score"}],
        "scoring": {"num_workers": 1},
        "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": 3, "max_val_samples": 4},
        "checkpointing": {"enabled": False},
    }
    return merged(config, changes)


def saved_responses(run):
    from tp.loop import saved_rollouts
    from tp.runs.checkpoints import Checkpoints

    latest = Checkpoints(run).latest()
    assert not latest.faults()
    groups = [group for file in latest.state["data"]["rollouts"] for group in saved_rollouts.read(latest.path / file)]
    return [one for group in groups for progress in group.progress.values() for one in progress.values()]
