"""Reading a score out of ``metrics.json``, and which way is better."""

import re
from typing import Any

_COSTS = {"correlation", "error", "flops", "loss", "miss", "nll", "parameters", "seconds"}


def lower_is_better(metric: str) -> bool:
    """Whether a key is a cost, such as ``nll``, and not a rate of success."""
    return not _COSTS.isdisjoint(re.split("[^a-z]", metric.lower()))


def sign_of(metric: str) -> int:
    return -1 if lower_is_better(metric) else 1


def headline(metrics: dict[str, Any], metric: str) -> float:
    if not isinstance(metrics.get(metric), int | float):
        numbers = [key for key, value in metrics.items() if isinstance(value, int | float)]
        raise ValueError(f"no metric {metric!r}: set `metric` to one of {numbers}")
    return metrics[metric]
