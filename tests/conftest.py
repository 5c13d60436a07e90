"""Fixtures live beside what they set up, in tests/fixtures/."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.fixtures", "tests.support")
pytest_plugins = [
    f"tests.fixtures.{file.stem}" for file in sorted(Path(__file__).with_name("fixtures").glob("[a-z]*.py"))
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With several workers, a file stays on one. One worker has Slurm and the browser, which may both run apt."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    shared = {item.path for item in items if {"slurm", "browser"}.intersection(item.fixturenames)}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("system" if item.path in shared else str(item.path.stem)))
