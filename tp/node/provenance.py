"""What the first rank checks and records before a method starts: the inputs, and the software."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from tp import __version__
from tp.errors import JobError
from tp.extend.registry import OWN, plugins
from tp.lab.resolve import Resolved
from tp.node.inputs import pins_of
from tp.runs.init_from import initial_pin
from tp.runs.log import say
from tp.runs.pins import Pins
from tp.runs.run import AttemptFolder, Run
from tp.runs.versions import Versions

_ENGINES = (
    *("torch", "megatron-core", "vllm", "transformers", "tokenizers"),
    *("triton", "fla-core", "megatron-energon", "math-verify", "lm-eval"),
)


def require_pinned_inputs(run: Run, resolved: Resolved) -> None:
    """What the login node could not see is pinned now."""
    pins = Pins.of(run.dir)
    now = pins_of(resolved) | initial_pin(run)
    if changes := pins.changes_in_words(now):
        fix = f"restore that, or go on with it on purpose with `tp job resume {run.id} --accept-changes`"
        raise JobError("; ".join([*changes, fix]))
    if now.keys() - pins.inputs.keys():
        pins.but(inputs=now | pins.inputs).save(run.dir)


def installed_versions(*more: str | None) -> Versions:
    engines = {}
    for name in filter(None, (*_ENGINES, *more)):
        with suppress(PackageNotFoundError):
            engines[name] = version(name)
    own = {plugin.name: plugin.distribution.version or "" for plugin in plugins() if plugin.name != OWN}
    return Versions(tp=__version__, python=platform.python_version(), engines=engines, plugins=own)


def record_versions(run: Run, attempt: AttemptFolder, framework: str | None) -> None:
    now = installed_versions(framework)
    before = Versions.latest(run)
    if before and (changes := now.changes_since(before)):
        say(f"warning: the software has changed since the last attempt: {', '.join(changes)}")
    now.write(attempt.dir / "versions.json")
