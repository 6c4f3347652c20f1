"""Comparing today's answers with those that a release recorded."""

import json
from pathlib import Path

import pytest

QUERIES = ["queries/tall.png", "queries/wide.png"]


def assert_holds(actual, expected, place="it"):
    """Require all of ``expected``, to rounding. A dictionary may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{place} lacks {key!r}"
            assert_holds(actual[key], value, f"{place}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), place
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=2e-4, abs=2e-5), place
    else:
        assert actual == expected, place


def read_json(path):
    return json.loads(Path(path).read_text())


def checkpoint_of(released, name):
    if name in released["runs"]:
        return f"runs/{name}/final.pth"
    return released["hosts"][name]["checkpoint"]


def run_options(released, name):
    return f"{name}.py", "--data", released["runs"][name]["data"], "--device", "cpu"
