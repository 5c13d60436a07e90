"""Finds the jobs of launches in Slurm, each on its own cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from tp.cluster import slurm
from tp.cluster.slurm import SlurmError, SlurmJob
from tp.runs.records import Launch
from tp.runs.run import Run


@dataclass(frozen=True)
class Sighting:
    launch: Launch
    """With its job's id, also where sbatch never told it."""
    job: SlurmJob | None = None
    """None where Slurm does not know the job, or did not answer."""
    error: SlurmError | None = None


def look_up(launches: Sequence[Launch]) -> list[Sighting]:
    """Calls Slurm twice for each cluster at most, and once more for each submission that sbatch did not confirm."""
    sightings = _with_ids(launches)
    for cluster in {each.launch.cluster for each in sightings if each.launch.job}:
        there = {
            index: each.launch
            for index, each in enumerate(sightings)
            if each.launch.job and each.launch.cluster == cluster
        }
        jobs, error = _ask(list(there.values()), cluster)
        for index, launch in there.items():
            sightings[index] = Sighting(launch, jobs.get(launch.job or ""), error)
    return sightings


def note_launch(run: Run, **changes: object) -> None:
    """Changes the record of the current launch, as when its job has got an id."""
    record = Run(run.dir).record
    *earlier, last = record.launches
    run.save(record.but(launches=(*earlier, last.but(**changes))))


def _ask(launches: Sequence[Launch], cluster: str | None) -> tuple[dict[str, SlurmJob], SlurmError | None]:
    try:
        jobs = slurm.queued({launch.user for launch in launches}, cluster)
    except SlurmError as error:
        return {}, error
    gone = {launch.job for launch in launches if launch.job} - jobs.keys()
    return (slurm.accounted(gone, cluster) if gone else {}) | jobs, None


def _with_ids(launches: Sequence[Launch]) -> list[Sighting]:
    answers: dict[str, slurm.JobId | SlurmError | None] = {}
    sightings = []
    for launch in launches:
        lost = None if launch.job else launch.unconfirmed
        if lost and lost.mark not in answers:
            try:
                answers[lost.mark] = slurm.find_marked(lost.mark, launch.user, lost.clusters)
            except SlurmError as error:
                answers[lost.mark] = error
        answer = answers[lost.mark] if lost else None
        if lost and isinstance(answer, slurm.JobId):
            sightings.append(Sighting(launch.but(job=answer.element(lost.index), cluster=answer.cluster)))
        else:
            sightings.append(Sighting(launch, error=answer if isinstance(answer, SlurmError) else None))
    return sightings
