"""srun's reports, in the words of its source."""

import pytest

from tp.node.deaths import death_in


@pytest.mark.parametrize(
    ("reports", "cause"),
    [
        (["n2: task 1: Killed", "n1: task 0: Exited with exit code 1"], "rank 1 on n2: killed by SIGKILL"),
        (["n2: tasks 8-15: Segmentation fault (core dumped)"], "rank 8-15 on n2: killed by SIGSEGV"),
        (["n2: task 1: Out Of Memory"], "rank 1 on n2: killed (Out Of Memory)"),
        (["n1: task 0: Exited with exit code 1", "n2: task 1: Killed"], None),
    ],
)
def test_only_the_first_report_is_a_cause(reports, cause):
    found = death_in("\n".join(f"srun: error: {report}" for report in reports))
    assert (found and found.partition(";")[0]) == cause
