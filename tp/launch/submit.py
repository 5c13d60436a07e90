"""`tp submit`: resolve, check, plan, snapshot, render, queue.

`prepare_run` takes the first three steps, which create nothing. `RunSubmission.start` takes the others.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tp.cluster.profiles import Profile
from tp.config.node import Key, Node, dotted
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.inspection.inspector import Inspector
from tp.inspection.resuming import origin_findings
from tp.lab import snapshot
from tp.lab.lab import Experiment, Lab
from tp.lab.resolve import Resolved
from tp.launch.dispatch import Dispatch, Queueing
from tp.launch.forecast import Forecaster
from tp.launch.inputs import inspected, with_inputs
from tp.launch.pinning import loose_code_notices, pin_new_runs
from tp.launch.preflight import CheckedRun, check_run
from tp.launch.site_warnings import site_warnings
from tp.launch.submission import Started, Submission, unless_submitted
from tp.loop.undeclared import as_method
from tp.runs.init_from import find_origin, secure_weights
from tp.runs.records import ConfigRecord, Origin, RunRecord
from tp.runs.run import Run


def prepare_run(
    experiment: Experiment,
    profile: Profile,
    overrides: Sequence[str],
    queueing: Queueing,
    init_from: str | None = None,
    *,
    validate: bool = True,
    lab: Lab | None = None,
    response_tokens: int | None = None,
) -> "RunSubmission":
    """``lab`` gets the run, where that is not the experiment's own."""
    dispatch = queueing.dispatch(lab or experiment.lab, profile, recipe=experiment.recipe)
    checked = check_run(experiment, dispatch.profile, overrides, validate)
    if queueing.trace and as_method(checked.resolved.config) is None:
        raise InputError(f"--trace: {experiment.recipe.name} does not run on tp's trainer; drop it")
    origin = checked_origin([checked], dispatch, init_from, queueing.after)
    inspector = Inspector()
    (checked,) = inspected([checked], inspector)
    forecaster = Forecaster(dispatch.store, inspector, response_tokens)
    forecaster.require_room(checked.fit)
    folder = dispatch.store.propose(experiment.name)
    return RunSubmission(
        dispatch=dispatch,
        checked=checked,
        inspector=inspector,
        forecaster=forecaster,
        origin=origin,
        script=dispatch.script(folder.name, folder),
        warnings=checked.warnings + site_warnings([checked], dispatch),
    )


def checked_origin(
    runs: Sequence[CheckedRun], dispatch: Dispatch, spec: str | None, after: str | None
) -> Origin | None:
    origin = find_origin(dispatch.store, spec, after)
    for run in runs:
        with suppress(NotKnownYet):
            if origin and run.validated:
                run.resolved.judge(origin_findings(run.resolved, origin))
    return origin


@dataclass(frozen=True, kw_only=True)
class RunSubmission(Submission):
    checked: CheckedRun
    inspector: Inspector
    forecaster: Forecaster
    origin: Origin | None
    """The run whose weights it starts from."""

    def start(self, *, attached: bool) -> Started:
        dispatch, experiment = self.dispatch, self.checked.resolved.experiment
        dispatch.require_scheduler()
        (checked,) = with_inputs([self.checked], self.inspector)
        in_queue = dispatch.forecast(self.script)
        run = Run(dispatch.store.create(experiment.name))
        with unless_submitted([run], run.dir):
            taken = snapshot.take(experiment, run.dir / "snapshot")
            taken = pin_new_runs([run], [checked.resolved], taken, self.origin)
            write_run(run, checked, dispatch, self.forecaster, self.origin, taken.commit)
            secure_weights([run], waits=dispatch.dependency is not None)
            dispatch.queue(run, attached=attached)
        new_warnings = [line for line in checked.warnings if line not in self.warnings]
        notices = new_warnings + in_queue.warnings + taken.notices + loose_code_notices(checked.resolved)
        return Started([run], notices=notices, expected=in_queue.start)


def write_run(
    run: Run,
    checked: CheckedRun,
    dispatch: Dispatch,
    forecaster: Forecaster,
    origin: Origin | None,
    commit: str | None,
    sweep: str | None = None,
    varied: Mapping[str, str] | None = None,
) -> None:
    resolved = checked.resolved
    write_config(run, resolved)
    launch = dispatch.launch(resolved.inputs).but(plan=checked.fit.record, forecast=forecaster.forecast(checked.fit))
    record = RunRecord(
        experiment=resolved.experiment.name,
        method=resolved.recipe.name,
        project=resolved.project,
        created=time.time(),
        objective=resolved.recipe.objective,
        maximize=resolved.recipe.maximize,
        commit=commit,
        sweep=sweep,
        varied=dict(varied or {}),
        init_from=origin,
        launches=(launch,),
    )
    run.save(record)


def write_config(run: Run, resolved: Resolved) -> None:
    origins = dict(_origins(resolved.origins))
    ConfigRecord(values=resolved.stored, origins=origins).write(run.dir / "config.json")


def _origins(layers: Node, prefix: Key = ()) -> Iterator[tuple[str, str]]:
    """Each key in a list of mappings has its own, since ``-s rewards.0.weight=2`` sets only that one."""
    for key, node in layers.leaves(prefix):
        if isinstance(node.value, list) and any(isinstance(item.value, dict) for item in node.value):
            for index, item in enumerate(node.value):
                yield from _origins(item, (*key, index))
        else:
            yield dotted(key), str(node.place)
