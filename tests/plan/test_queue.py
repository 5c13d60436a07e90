"""What `tp submit` says of the real queue."""

import re

import pytest

from tp.cluster.sbatch import forecast


@pytest.mark.slow
@pytest.mark.slurm
def test_submit_shows_the_expected_start(slurm, toy):
    profile = toy.profile("later", inherits="cpu", memory_per_device="1G", sbatch=["--begin=now+2days"])
    done = toy.call("submit", "toy", "--profile", profile)
    assert re.search(r"Slurm expects it to start at \d{4}-\d\d-\d\d \d\d:\d\d", done.stdout), done.stderr


@pytest.mark.slow
@pytest.mark.slurm
def test_a_job_that_slurm_cannot_start_gets_a_warning(slurm):
    [warning] = forecast("#!/bin/sh\n#SBATCH --nodes=99\ntrue\n").warnings
    assert "sees no way to start it" in warning
