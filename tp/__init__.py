"""tp post-trains language models on Slurm clusters.

The names in ``__all__`` are the public Python API. Every other module is private and may change.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that `import tp` costs nothing and needs neither pydantic nor torch.
_PUBLIC = {
    "InputError": "tp.errors",
    "Section": "tp.config.schema",
    "setting": "tp.config.schema",
    "hookimpl": "tp.extend.hooks",
    "Recipe": "tp.extend.recipe",
    "Reward": "tp.extend.reward",
    "Completion": "tp.extend.reward",
    "Environment": "tp.extend.environment",
    "Env": "tp.extend.environment",
    "Task": "tp.extend.environment",
    "Observation": "tp.extend.environment",
    "Action": "tp.extend.environment",
    "Outcome": "tp.extend.environment",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tp' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
