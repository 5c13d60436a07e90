"""Which rewards score a completion, and how they are run."""

from typing import Any, Literal

from tp.config.changes import changed_in
from tp.config.schema import Context, NotKnownYet, Section, setting
from tp.extend.naming import names_code, suggest_component
from tp.extend.options import ComponentConfig
from tp.extend.registry import components, load, missing
from tp.extend.reward import Reward
from tp.rewards.from_source import FOLDER, read_reward
from tp.rewards.model import MODEL_REWARD

OnError = Literal["leave_out", "zero"]


def find_reward(name: str, context: Context) -> tuple[Reward, type[Section]]:
    """A reward and the schema of its options."""
    known: dict[str, Reward] = components("rewards")
    if name not in known and names_code(name):
        return read_reward(name, context)
    if name not in known:
        raise missing("rewards", name, f"unknown reward {name}; {suggest_component(name, [*known], FOLDER, context)}")
    reward = known[name]
    return reward, load("rewards", name, reward.options) if reward.options else Section


class RewardConfig(ComponentConfig):
    kind = "rewards"
    name: str = setting(..., "A registered reward, common/rewards/FILE.py:FUNCTION, or package.module:FUNCTION.")
    weight: float = setting(1.0, "The reward's factor in the total.")
    options: dict[str, Any] = setting({}, "The reward's own settings.")
    label: str | None = setting(None, "The name in the metrics; null is the reward's own.", pattern=r"^[\w.-]+$")
    pass_mark: float | None = setting(None, "The value of this reward that counts as correct; see docs/tasks.md.")
    timeout_seconds: float | None = setting(None, "The time limit; null is scoring.timeout_seconds.", gt=0, le=1e5)
    on_error: OnError | None = setting(None, "What a failed call of this reward means; null is scoring.on_error.")

    def find(self, context: Context) -> tuple[Reward, type[Section]]:
        return find_reward(self.name, context)

    @property
    def is_model(self) -> bool:
        """Whether the trainer computes it, and not a process of its own."""
        return self.name == MODEL_REWARD

    @property
    def model_name(self) -> str:
        name = self.options.get("model_name")
        if not isinstance(name, str) or not name:
            raise NotKnownYet("options.model_name")
        return name


class ScoringConfig(Section):
    timeout_seconds: float | None = setting(
        None,
        "Time for one completion, from when its scoring starts; null is 10, 120 for judge, 600 for code.",
        gt=0,
        le=1e5,
    )
    num_workers: int | None = setting(
        None, "A rank's processes for each reward; null is its cores, up to 8.", ge=1, also=["env.math.num_workers"]
    )
    concurrency: int = setting(32, "Calls of an async reward that a rank has in flight.", ge=1)
    on_error: OnError = changed_in(
        "tp/grpo",
        "1.1",
        setting(
            "leave_out",
            "When a reward fails or times out, leave_out drops the completion from its group's baseline and from the "
            "loss. zero counts that reward as 0.",
        ),
        before="zero",
    )
    max_errors_in_a_row: int = setting(
        16, "The run stops once a reward has failed on this many completions in a row, in whole batches.", ge=1
    )

    def miniature(self) -> dict[str, Any]:
        return {"num_workers": 1}
