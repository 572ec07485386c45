"""The public surface changes only on purpose."""

from pathlib import Path

import pytest

from release.surface import surface

pytestmark = pytest.mark.slow
RECORDED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_all_that_was_released_is_still_there():
    assert RECORDED - surface() == set()


def test_nothing_is_public_by_accident():
    assert surface() - RECORDED == set(), (
        "if these are to be kept for ever, add them to surface.txt"
    )
