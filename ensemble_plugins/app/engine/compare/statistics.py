"""What the scores of a comparison say."""

import statistics
from collections.abc import Sequence
from typing import Any

from scipy import stats

from ensemble_plugins.app.engine.metrics import lower_is_better, sign_of


def paired_gain(
    ours: Sequence[float], theirs: Sequence[float], metric: str = "accuracy"
) -> dict[str, Any]:
    """Return how much better ours is over seeds, with its 95% Student interval if there is one."""
    sign = sign_of(metric)
    differences = [sign * (a - b) for a, b in zip(ours, theirs, strict=True)]
    mean, seeds = statistics.fmean(differences), len(differences)
    if seeds == 1:
        return {"mean": mean, "interval": None}
    half = float(stats.t.ppf(0.975, seeds - 1)) * statistics.stdev(differences) / seeds**0.5
    return {"mean": mean, "interval": [mean - half, mean + half]}


def verdict(gain: dict[str, Any], metric: str, rival: str = "baseline") -> str:
    cost = lower_is_better(metric)

    def number(value: float) -> str:
        return f"{-value:+.3f}" if cost else f"{100 * value:+.1f}"

    size = f"{number(gain['mean'])} {'in' if cost else 'points of'} {metric}"
    whom = "its baseline" if rival == "baseline" else f"its best rival, {rival}"
    against = "" if rival == "baseline" else f" against {whom}"
    if gain["interval"] is None:
        return f"One seed cannot show a difference: the ensemble is at {size}{against}."
    low, high = gain["interval"]
    ends = (high, low) if cost else (low, high)
    evidence = f"{size} (95% interval {' to '.join(map(number, ends))})"
    if low <= 0 <= high:
        return f"No clear difference: the ensemble is at {evidence}{against}."
    return f"The ensemble is {'better' if low > 0 else 'worse'} than {whom}: {evidence}."


def share_kept(ours: float, single: float, ceiling: float, metric: str) -> float | None:
    """Return our share of the true ensemble's gain over a single model, if it has a gain."""
    sign = sign_of(metric)
    return (ours - single) / (ceiling - single) if sign * (ceiling - single) > 0 else None
