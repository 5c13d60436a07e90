"""Fixtures live beside what they set up, in tests/fixtures/."""

import sys
from pathlib import Path

import pytest

from tp.process import gc_tuning

gc_tuning.spare_imports()
if not Path("/dev/nvidiactl").exists():  # they are installed for Triton's interpreter, which has a process of its own
    sys.modules.update(triton=None, fla=None)
pytest.register_assert_rewrite("tests.fixtures", "tests.support")
pytest_plugins = [
    f"tests.fixtures.{file.stem}" for file in sorted(Path(__file__).with_name("fixtures").glob("[a-z]*.py"))
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With several workers, a file stays on one. One worker has Slurm, the browser and the sandbox: all may run apt.

    Slow groups go first, so that quick ones are left to even out the end.
    """
    if not hasattr(config, "workerinput"):
        return
    shared = {item.path for item in items if {"slurm", "browser", "bubblewrap"}.intersection(item.fixturenames)}
    groups = {item: "system" if item.path in shared else item.path.stem for item in items}
    slow = {group for item, group in groups.items() if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (groups[item] != "system", groups[item] not in slow))
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
