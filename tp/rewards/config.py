"""Which rewards score a completion, and how they are run."""

from tp.config.schema import Section, setting


class RewardConfig(Section):
    name: str = setting(..., "A registered reward.")
    weight: float = setting(1.0, "Its factor in the total.")


class ScoringConfig(Section):
    timeout_seconds: float = setting(10.0, "Time for one completion, counted from when its scoring starts.", gt=0)
