"""Fixtures live beside what they set up, in tests/fixtures/."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.fixtures", "tests.support")
pytest_plugins = [
    f"tests.fixtures.{file.stem}" for file in sorted(Path(__file__).with_name("fixtures").glob("[a-z]*.py"))
]
