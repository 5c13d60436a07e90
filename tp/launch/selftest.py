"""`tp doctor`'s job, which has neither an experiment nor a config."""

import time

from tp.cluster.profiles import Profile
from tp.lab.lab import Lab
from tp.launch.dispatch import Queueing
from tp.launch.submission import unless_submitted
from tp.runs.records import RunRecord
from tp.runs.run import Run

ENTRY = "tp.node.selftest:run"


def start_selftest(lab: Lab, profile: Profile, flags: dict[str, str]) -> Run:
    if not profile.local:
        flags = {"time": "20m"} | flags
    dispatch = Queueing(flags=flags).dispatch(lab, profile)
    dispatch.require_scheduler()
    run = Run(dispatch.store.create("doctor"))
    with unless_submitted([run], run.dir):
        record = RunRecord(
            experiment="doctor",
            method="tp/doctor",
            project=lab.name,
            created=time.time(),
            objective="",
            maximize=False,
            entry=ENTRY,
            launches=(dispatch.launch().but(max_restarts=0),),
        )
        run.save(record)
        dispatch.queue(run, attached=True)
    return run
