"""What verl 0.9.0 needs of a node, and would be slow to say, or never say."""

import sys
from importlib.util import find_spec

from tp.errors import JobError
from tp_verl.config import VerlConfig

_CPUS_A_GPU = 3
_STORAGE_UNITS = 8


def reserved_cpus(config: VerlConfig, gpus: int) -> int:
    """The fewest that Ray must count on a node, or verl waits for ever. They are a tally, and bind no process."""
    units = config.overridden("transfer_queue.backend.SimpleStorage.num_data_storage_units", _STORAGE_UNITS)
    # TransferQueue's controller holds one more. Ray places verl's other actors only where yet another is free.
    return _CPUS_A_GPU * gpus + (units or 0) + 2


def require_flash_attention(config: VerlConfig) -> None:
    """verl loads the model with flash_attention_2, whatever use_remove_padding says."""
    chooses_another = any("attn_implementation" in override for override in config.overrides)
    # With kernels, transformers fetches a build of its own.
    if not (chooses_another or find_spec("flash_attn") or find_spec("kernels")):
        fix = f"run `{sys.executable} -m pip install --no-build-isolation flash-attn`, or use verl's image"
        raise JobError(f"verl needs flash-attn, also without use_remove_padding; {fix}")
