"""What a run of self-play starts from: the model, an adapter, or the whole of another run's checkpoint."""

import re
import shutil
from collections.abc import Iterable
from typing import Any

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.methods.reinforce.opponents import adapter_folder, read_adapter
from tp.models.adapters import adaptable
from tp.models.shapes import known_shape
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.init_from import link
from tp.runs.job import Job
from tp.runs.run import Run
from tp.trainer.config import PolicyConfig


class StartingPolicyConfig(Section):
    uid: str = setting("base", "The name of the policy that the run starts with, in samples and ratings.", min_length=1)
    path: str | None = setting(
        None, "A self-play run's checkpoints/step_N to go on from, or a peft folder for the adapter's first weights."
    )


class StartConfig(Section):
    policy: StartingPolicyConfig = StartingPolicyConfig()
    iteration: int = setting(0, "The iterations that are done already. A run's checkpoint knows its own.", ge=0)
    wandb_id: str | None = setting(None, "The W&B run to go on logging to.", min_length=1)

    def whole(self, context: Context) -> Checkpoint | None:
        """The checkpoint to go on from, where the path names more than an adapter."""
        if self.policy.path and (record := context.locate(f"{self.policy.path}/checkpoint.json")).is_file():
            return Checkpoint.read(record.parent)
        return None

    def miniature(self) -> dict[str, Any]:
        return {"iteration": 0, "policy": StartingPolicyConfig(uid=self.policy.uid)}

    def findings(self, policy: PolicyConfig, context: Context) -> Iterable[Finding]:
        uid = self.policy.uid
        path = self.policy.path
        own = policy.lora_cfg
        later = re.fullmatch(r"iteration-(\d+)", uid)
        try:
            whole = self.whole(context)
            found = read_adapter(adapter_folder(path, context)) if path else None
        except InputError as error:
            yield Finding("policy.path", str(error))
            return
        if whole and self.iteration not in (0, whole.step):
            yield Finding("iteration", f"the checkpoint is of iteration {whole.step}; write that, or 0")
        if whole and uid not in ("base", f"iteration-{whole.step}"):
            yield Finding("policy.uid", f"gives way to the checkpoint's own, iteration-{whole.step}", True)
        if not whole and (uid == "random" or (later and int(later[1]) > self.iteration)):
            yield Finding("policy.uid", f"{uid} is the name of another player; change it, or checkpoint.iteration")
        if found:
            shape = known_shape(policy.model_name, context)
            modules = own.target_modules or (adaptable(shape) if shape else found.modules)
            if (found.rank, found.alpha, set(found.modules)) != (own.dim, own.alpha, set(modules)):
                has = f"rank {found.rank}, alpha {found.alpha:g} and the modules {', '.join(found.modules)}"
                yield Finding("policy.path", f"its adapter has {has}; set learner.lora_cfg to that")


def adopt(source: Checkpoint, job: Job) -> None:
    """Makes another run's checkpoint this run's first, from which it then resumes."""
    home = source.path.resolve().parents[1]
    if (home / "run.json").exists() and (origin := Run(home).record.init_from) and not job.init_from:
        raise InputError(f"{source.path} sits on another run's weights; add --init-from {origin.dir}@{origin.step}")
    checkpoints = Checkpoints(job.dir)
    checkpoints.clear_drafts()
    draft = shutil.copytree(source.path, checkpoints.draft(source.step), copy_function=link)
    draft.rename(checkpoints.folder / f"step_{source.step}")
