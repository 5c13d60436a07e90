"""Objects between ranks."""

import pytest

pytestmark = pytest.mark.slow


def _exchanges():
    from tp.device import world

    world.start("cpu")
    own = "x" * 100_000 * world.rank()
    lengths = [len(one) for one in world.gather(own)], [len(one) for one in world.to_first(own)]
    return *lengths, world.gather(world.rank(), world.writers()), world.anyone(world.rank() == 4)


@pytest.mark.parametrize("count", [2, 5])
def test_values_come_in_the_order_of_their_ranks(ranks, count):
    for rank, (gathered, on_first, numbers, anyone) in enumerate(ranks(count, _exchanges)):
        assert gathered == [100_000 * other for other in range(count)]
        assert on_first == (gathered if rank == 0 else [])
        assert numbers == list(range(count))
        assert anyone == (count == 5)
