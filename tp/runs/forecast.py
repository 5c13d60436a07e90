"""What a run was expected to cost. It is a part of ``run.json``."""

from typing import Self

from tp.runs.files import Part


class Range(Part):
    low: float
    expected: float
    high: float

    @classmethod
    def around(cls, expected: float, factor: float = 1.0) -> Self:
        return cls(low=expected / factor, expected=expected, high=expected * factor)

    def times(self, factor: float) -> Self:
        return self.but(low=self.low * factor, expected=self.expected * factor, high=self.high * factor)


class StepSize(Part):
    """The work of one step, beside the model."""

    samples: int
    group_size: int = 1
    """Samples that share a prompt."""
    length: int
    """The most tokens of a sequence."""
    prompt_tokens: float
    """The mean. Where nothing is sampled, it is that of whole rows."""
    common_prefix: int = 0
    """The part of that with which all rows begin, and which is computed once."""
    response_tokens: float = 0
    """The mean."""
    new_tokens: int | None = None
    """The most of a response."""
    epochs: int = 1
    max_age: int = 0
    """The steps by which a response may lag, and so over which a long one may be spread."""
    overlaps: bool = False
    """Whether a pool samples while the trainer trains."""

    @property
    def own_prompt_tokens(self) -> float:
        """What each sample adds to the prompts that are computed."""
        return max(1, self.prompt_tokens - self.common_prefix) / self.group_size


class RunForecast(Part):
    """What depends on the number of steps is None where that is not known."""

    steps: Range | None
    step_seconds: Range
    hours: Range | None
    """On the nodes, without the wait in the queue."""
    device_hours: Range | None
    requeues: Range | None
    disk_gib: Range | None
    assumptions: tuple[str, ...]
    calibrated_by: str | None = None
    step: StepSize
    likeness: str
    """Equal for runs that can calibrate each other."""
    prompts: str
    """Equal for runs whose responses are likely to be as long."""
