"""Each tensor's gradient in one step, by its name in the model's files."""

import tempfile
import warnings
from pathlib import Path

import torch

from tests.fixtures.models import save_as_published, tensors
from tests.support.parity import WEIGHTED, mine, start_trainer


def tps_gradients(folder, groups, loss=WEIGHTED, step=(), **settings):
    """The step's metrics, and the gradients. After one update with no clipping, Adam's first moment is a tenth."""
    from torch.distributed import checkpoint

    from tp.device import world

    trainer = start_trainer(folder, max_grad_norm=None, **settings)
    metrics = trainer.step(mine(groups), loss, **dict(step))
    with tempfile.TemporaryDirectory() as own:
        saved = Path(world.gather(own)[0])
        trainer.stage(saved)()
        world.barrier()
        stored = checkpoint.FileSystemReader(saved).read_metadata().state_dict_metadata
        found = {key: torch.empty(entry.size) for key, entry in stored.items() if key.startswith("exp_avg.")}
        with warnings.catch_warnings(action="ignore"):  # that there are no ranks
            checkpoint.load(found, checkpoint_id=saved, no_dist=True)
        world.barrier()
    return metrics, {key.removeprefix("exp_avg."): 10 * moment.numpy() for key, moment in found.items()}


def transformers_gradients(model, loss):
    """It spoils the model."""
    loss.backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    with tempfile.TemporaryDirectory() as folder:
        save_as_published(model, folder)
        return {name: tensor.numpy().copy() for name, tensor in tensors(Path(folder)).items()}


def worst_error(found, expected):
    """The largest distance of a tensor's gradient from the expected one, over that one's norm.

    Some are 0 but for rounding, as that of a bias on all keys. So no norm counts as under 1e-3 of the largest.
    """
    pairs = [(torch.from_numpy(found[name]).flatten(), torch.from_numpy(expected[name]).flatten()) for name in found]
    least = max(wanted.norm() for _, wanted in pairs) / 1000
    return max(float((ours - wanted).norm() / max(wanted.norm(), least)) for ours, wanted in pairs)
