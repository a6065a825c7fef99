"""A program that was written against a release keeps working."""

from pathlib import Path

from tests.surface import surface


def test_every_released_name_argument_flag_route_and_field_is_still_there():
    released = (Path(__file__).parent / "data" / "released.txt").read_text("utf-8").splitlines()
    assert sorted(set(released) - surface()) == []
