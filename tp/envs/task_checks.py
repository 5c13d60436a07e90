"""Whether each task has all that it needs, for a section with the keys ``data``, ``rewards`` and ``environment``."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tp.config.schema import Context, Finding
from tp.data.config import PromptData
from tp.envs.config import EnvironmentConfig, check_single_player
from tp.envs.task_config import TaskData, task_specs
from tp.rewards.config import RewardConfig


def check_tasks(
    data: PromptData | None,
    rewards: Sequence[RewardConfig],
    environment: EnvironmentConfig | None,
    context: Context,
    *,
    needs_rewards: bool = True,
) -> Iterator[Finding]:
    specs = task_specs(data, rewards, environment)
    sources = data._written_sources().values() if isinstance(data, TaskData) else ()
    of_seeds = {source.name for source in sources if source.num_seeds}
    for name, spec in specs.items():
        if name in of_seeds and spec.environment is None:
            yield Finding(f"{spec.key}num_seeds", "gives rows with no prompt, so the task needs an environment")
            continue
        has_data = data is not None and name not in of_seeds
        for finding in check_single_player(spec.environment, spec.rewards, context, has_data=has_data):
            if needs_rewards or spec.rewards or finding.key != "rewards":
                yield replace(finding, key=spec.key + finding.key)
    if environment and not any(spec.environment is environment for spec in specs.values()):
        yield Finding("environment", "does nothing, since every task has its own; remove it", warning=True)
