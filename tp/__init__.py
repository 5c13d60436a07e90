"""tp post-trains language models on Slurm clusters.

The public Python API is the names in ``__all__`` here, in `tp.selfplay` and in `tp.families`. The rest may change.
``__init__.pyi`` names them again for type checkers.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.1"

# Loaded on first use, so that `import tp` costs nothing and needs neither pydantic nor torch.
_PUBLIC = {
    "train": "tp.api.train",
    "get_algorithm_config": "tp.api.config",
    "open_run": "tp.api.runs",
    "InputError": "tp.errors",
    "JobError": "tp.errors",
    "Section": "tp.config.schema",
    "setting": "tp.config.schema",
    "Finding": "tp.config.schema",
    "Context": "tp.config.schema",
    "check_plugin": "tp.extend.contract",
    "hookimpl": "tp.extend.hooks",
    "Recipe": "tp.extend.recipe",
    "Job": "tp.runs.job",
    "MethodConfig": "tp.loop.method",
    "Requirements": "tp.loop.method",
    "ModelSpec": "tp.loop.method",
    "LoopConfig": "tp.loop.config",
    "BatchedPolicyConfig": "tp.loop.config",
    "CheckpointingConfig": "tp.loop.config",
    "DataConfig": "tp.data.config",
    "Example": "tp.data.example",
    "DataLayout": "tp.extend.data_layout",
    "Training": "tp.loop.training",
    "Sample": "tp.trainer.batch",
    "Batch": "tp.trainer.batch",
    "ValueBatch": "tp.trainer.batch",
    "Loss": "tp.trainer.batch",
    "RLConfig": "tp.rl.config",
    "RLLoopConfig": "tp.rl.config",
    "PolicyLossConfig": "tp.rl.loss_config",
    "NamesModel": "tp.models.revisions",
    "CodeConfig": "tp.rl.code",
    "Curriculum": "tp.rl.curriculum",
    "run_rl": "tp.rl.loop",
    "RLTraining": "tp.rl.training",
    "Group": "tp.rl.trajectory",
    "Trajectory": "tp.rl.trajectory",
    "GRPOConfig": "tp.methods.grpo.config",
    "run_grpo": "tp.methods.grpo.loop",
    "Logger": "tp.extend.logger",
    "LoggedRun": "tp.extend.logger",
    "Reward": "tp.extend.reward",
    "Completion": "tp.extend.reward",
    "Environment": "tp.extend.environment",
    "Env": "tp.extend.environment",
    "Task": "tp.extend.environment",
    "Observation": "tp.extend.environment",
    "Action": "tp.extend.environment",
    "Outcome": "tp.extend.environment",
    "Cooker": "tp.extend.energon",
    "TaskEncoder": "tp.extend.energon",
    "Conversation": "tp.extend.energon",
    "Encoded": "tp.extend.energon",
    "GenericSFT": "tp.data.energon.encoder",
}
__all__ = [*_PUBLIC, "report"]


def __getattr__(name: str) -> Any:
    if name == "report":
        return import_module("tp.report")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tp' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
