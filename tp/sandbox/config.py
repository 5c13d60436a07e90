"""The options of everything that runs a model's code."""

from collections.abc import Iterable
from typing import Literal

from tp.config.schema import Context, Finding, Section, setting


class SandboxOptions(Section):
    sandbox: Literal["auto", "none"] = setting(
        "auto", "auto is bubblewrap, or Apptainer where the profile has sandbox_image. none runs the code as you."
    )
    seconds: float = setting(5, "Time for one run of the code.", gt=0, le=3600)
    memory_mib: int = setting(1024, "Memory of all its processes and files together.", ge=64)
    processes: int = setting(16, "Most processes and threads at one time.", ge=1, le=4096)
    output_kib: int = setting(1024, "Most that one run may print.", ge=1)

    def check(self, context: Context) -> Iterable[Finding]:
        if self.sandbox == "none":
            yield Finding("sandbox", "is none, so the model's code can read your files and use the network", True)

    def _require_runnable(self) -> None:
        from tp.sandbox.session import Sandbox

        Sandbox(self).close()
