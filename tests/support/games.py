"""Games for tests of self-play, as a lab's file, a config for them, and a season that needs no engine."""

from types import SimpleNamespace

from tests.support.jobs import merged, run_method
from tp.config.schema import Context
from tp.envs.pool import EnvironmentPools
from tp.extend.registry import find_recipe
from tp.models.adapters import Adapter
from tp.runs.job import Job

SOURCE = '''
import random, string, time

from tp import Observation, Outcome


class Duel:
    """Each player says a character in each round, and the highest sum wins. A question mark is invalid."""

    def __init__(self, rounds: int = 1, fresh: bool = True, delay: float = 0, listed: bool = True):
        self.rounds, self.fresh, self.delay = rounds, fresh, delay
        self.actions = list(string.ascii_letters + string.digits) * listed

    def reset(self, task):
        self.sums, self.turn = [0] * task.players, 0
        return self.observe()

    def observe(self, invalid=False):
        seat = self.turn % len(self.sums)
        return Observation(f"Turn {self.turn}", seat=seat, fresh=self.fresh, actions=self.actions, invalid=invalid)

    def step(self, action):
        time.sleep(random.SystemRandom().random() * self.delay)
        if action.text == "[?]":
            return self.observe(invalid=True)
        self.sums[self.turn % len(self.sums)] += ord(action.text.strip("[]")[:1] or " ")
        self.turn += 1
        if self.turn < self.rounds * len(self.sums):
            return self.observe()
        tie = len(set(self.sums)) == 1
        return Outcome([0 if tie else 1 if one == max(self.sums) else -1 for one in self.sums], reason=action.text)
'''
DUEL = "common/environments/games.py:Duel"


def selfplay_config(folder, model, game=None, **changes):
    """For runs in subfolders of ``folder``, which stands in for their lab."""
    (folder / "common/environments").mkdir(parents=True, exist_ok=True)
    (folder / "common/environments/games.py").write_text(SOURCE)
    game = {"id": DUEL, "prompt_template": "plain"} | (game or {})
    stages = {"final": {"role_advantage": {"tau": 0.1}}, "sampling": {"normalize_by_env": {"z_score": True}}}
    config = {
        "model_name": str(model),
        "training_iterations": 2,
        "evaluation_runs_per_env": 4,
        "env_sampler": {"train": [game], "eval": [game]},
        "learner": {"num_gpus": None, "local_batch_size": 8, "learning_rate": 1e-2, "max_generation_len": 2}
        | {"lora_cfg": {"lora_rank": 4, "lora_alpha": 8}},
        "replay_buffer": {"max_buffer_size": 64, "reward_transformations": stages},
        "vllm_config": {"max_model_len": 256, "max_loras": 2},
        "environment": {"reproducible": True},
        "checkpointing": {"metric_name": None},
    }
    return merged(config, changes)


def run_selfplay(folder, config):
    return run_method("reinforce", folder, config)


def begin_season(folder, config, sampler, rehearsal=False):
    """With a `ScriptedSampler`, and a trainer that has no weights."""
    from tp.device import world
    from tp.methods.reinforce.collector import Collector
    from tp.methods.reinforce.league import League

    config, rank = find_recipe("reinforce").load_schema().model_validate(config), world.rank()
    job = Job(config=config, context=Context(folder.parent, folder.parent), dir=folder, rank=rank, rehearsal=rehearsal)
    trainer = SimpleNamespace(adapter=Adapter(4, 8, ("q_proj",)), weights=dict)
    training = SimpleNamespace(sampler=sampler, trainer=trainer, step=1)
    collector = Collector(job, EnvironmentPools(job.context), League(job) if rank == 0 else None, training)
    collector.begin()
    return collector
