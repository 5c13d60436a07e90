"""The jobs that wait for a job."""

import re

from tp.cluster import slurm


def redirect(user: str, old: str, new: str, cluster: str | None = None) -> None:
    """Makes the user's jobs that wait for ``old`` wait for ``new``. Slurm cancels them once ``old`` has failed."""
    where = slurm.on(cluster)
    text = slurm.call("squeue", *where, "-h", "-a", "-t", "PENDING", "-u", user, "-o", "%i|%E")
    refusals = []
    for job, dependency in re.findall(r"^(\S+)\|(\S+)$", text, re.MULTILINE):
        if job.partition("_")[0] == new.partition("_")[0]:
            continue  # it waits for the job that it replaces
        # squeue writes afterok:81(unfulfilled) and 82_[0-9%2]. scontrol takes neither the state nor the %2.
        plain = re.sub(r"\(\w+\)", "", dependency)
        changed = re.sub(rf"(?<=:){old}(?![\d_])", new, plain)
        if changed == plain:
            continue
        try:
            slurm.call("scontrol", *where, "update", f"JobId={re.sub(r'%[0-9]+', '', job)}", f"Dependency={changed}")
        except slurm.SlurmBusy:
            raise
        except slurm.SlurmError as error:  # as when that job has just been cancelled, which must not cost the others
            refusals.append(f"job {job}: {error}")
    if refusals:
        raise slurm.SlurmError("; ".join(refusals))
