"""`tp doctor`'s job, which needs the card to itself."""

from tests.support.gpu import MARKS, NEEDS_VLLM

pytestmark = [*MARKS, NEEDS_VLLM]


def test_the_doctors_job_passes(lab, tp):
    result = tp("doctor", "--profile", "local:1")
    assert result.code == 0, result.err
