"""SimPO's registration and keys. The login node imports this module, so it imports no torch."""

from pathlib import Path

import tp


class SimPO(tp.LoopConfig):
    beta: float = tp.setting(2.0, "Scales a response's mean log-prob into its reward.", gt=0, often=True)
    gamma: float = tp.setting(1.0, "The margin by which the chosen response should win.", ge=0, often=True)


class Pairs(tp.DataConfig):
    need = "pairs"


class Config(tp.MethodConfig):
    simpo: SimPO = SimPO()
    policy: tp.BatchedPolicyConfig
    data: Pairs
    checkpointing: tp.CheckpointingConfig = tp.CheckpointingConfig()

    def requirements(self) -> tp.Requirements:
        return tp.Requirements(loop=self.simpo, samples=2 * self.policy.train_global_batch_size, together=2)


@tp.hookimpl
def tp_recipes() -> list[tp.Recipe]:
    return [
        tp.Recipe(
            name="simpo/simpo",
            usual={"policy.optimizer.kwargs.lr": "3e-7 to 1e-6", "simpo.beta": "2 to 10", "simpo.gamma": "0.5 to 3"},
            summary="Preference optimization without a reference model",
            schema="tp_simpo:Config",
            run="tp_simpo.loop:run",
            folder=Path(__file__).parent,
        )
    ]
