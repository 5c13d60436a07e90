"""A job's config as Hydra's overrides of verl's ppo_trainer.yaml."""

import json
import re
from pathlib import Path
from typing import Any

from tp import Job
from tp.models import hub
from tp.runs.compare import flatten
from tp_verl.config import VerlConfig
from tp_verl.data import files_for_verl

_VERLS = {"data", "actor_rollout_ref", "algorithm", "reward", "trainer"}


def overrides(job: Job, folder: Path) -> list[str]:
    """``folder`` is verl's part of the run directory."""
    config: VerlConfig = job.config
    values = flatten(config.model_dump(include=_VERLS))
    for key, path in (("train_files", config.data.train_files), ("val_files", config.data.val_files)):
        if path:
            values[f"data.{key}"] = files_for_verl(path, job.context, config.data_source, folder / f"{key}.jsonl")
    if not config.data.val_files:  # verl loads a validation set even where it never validates
        values |= {"data.val_files": values["data.train_files"], "data.val_max_samples": 1}
        values |= {"trainer.test_freq": -1, "trainer.val_before_train": False}
    if reward := config.reward.custom_reward_function.path:
        values["reward.custom_reward_function.path"] = str(job.context.locate(reward))
    values |= {
        "actor_rollout_ref.model.path": str(hub.fetch_model(config.actor_rollout_ref.model.path, job.context)),
        "trainer.total_epochs": config.epochs,
        "trainer.nnodes": job.config.cluster.num_nodes,
        "trainer.n_gpus_per_node": job.config.cluster.gpus_per_node,
        "trainer.project_name": job.config.project or "tp",
        "trainer.experiment_name": job.dir.name,
        "trainer.logger": ["console", "file"],
        "trainer.default_local_dir": str(folder),
        "trainer.resume_mode": "auto",
        "hydra.run.dir": str(folder / "hydra"),
        "hydra.output_subdir": None,  # it would store the overrides, which may hold a secret from the environment
    }
    ours = [f"{key}={_literal(value)}" for key, value in values.items()]
    return [*ours, *config.overrides, "trainer.max_actor_ckpt_to_keep=null"]  # tp prunes, and the last override wins


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    # OmegaConf reads ${ as a reference, and Hydra a quote as the end. Backslashes are special only before these.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + "\\'" * bool(found[2]), text) + "'"
