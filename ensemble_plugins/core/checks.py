"""Checks on the settings that users pass."""

import math
from collections.abc import Collection, Sequence

MAX_MEMBERS = 64


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")


def check_count(name: str, value: object, most: float = math.inf) -> None:
    """Refuse anything but a whole number from 1 to ``most``."""
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        bounds = "of at least 1" if most == math.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be a whole number {bounds}, got {value!r}")


def check_counts(name: str, values: Sequence[int], most: float = math.inf) -> tuple[int, ...]:
    """Refuse anything but a list of one to ``most`` whole numbers of at least 1."""
    if not isinstance(values, Sequence):
        raise ValueError(f"{name} must be a list of whole numbers, got {values!r}")
    check_count(f"the number of {name}", len(values), most)
    for value in values:
        check_count(f"each of {name}", value)
    return tuple(values)


def check_weight(name: str, value: object) -> None:
    """Refuse anything but a finite number that is not negative."""
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")
