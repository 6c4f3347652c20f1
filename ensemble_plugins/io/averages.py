"""Putting a file's moving average (EMA) in the place of the weights that it follows."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from ensemble_plugins.io.weight_names import below, is_averaged, only_trains, splittings

Weights = Mapping[str, Tensor]


def counterparts(copy: Weights, weights: Weights, preferred: str = "") -> dict[str, str]:
    """Return the name in ``weights`` of each tensor in a copy of them, which has another prefix.

    Where several parts of ``weights`` fit equally well, one below ``preferred`` is taken.
    """
    places = defaultdict(list)
    for name, value in weights.items():
        for prefix, rest in splittings(name):
            places[rest, value.shape].append(prefix)
    found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, value in copy.items():
        for own, rest in splittings(name):
            for prefix in places.get((rest, value.shape), ()):
                found[own, prefix][name] = prefix + rest

    def rank(pair: tuple[str, str]) -> tuple[int, ...]:
        own, prefix = pair
        is_other = not prefix.startswith(preferred)
        return -len(found[pair]), len(own), only_trains(prefix), is_other, len(prefix)

    return found[min(found, key=rank)] if found else {}


def _by_order(average: Weights, weights: Weights) -> dict[str, str]:
    """Pair a list of tensors with a model's state, or else with its parameters."""
    if not all(name.rpartition(".")[2].isdecimal() for name in average):
        return {}
    parameters = [k for k, v in weights.items() if v.is_floating_point() and ".running_" not in k]
    for names in (list(weights), parameters):
        if [weights[name].shape for name in names] == [value.shape for value in average.values()]:
            return dict(zip(average, names, strict=True))
    return {}


def _root(name: str) -> str:
    """Return a name up to the last part that calls it an average."""
    parts = name.split(".")
    last = max((place for place, part in enumerate(parts) if is_averaged(part)), default=0)
    return ".".join(parts[: last + 1])


def _identity(tensor: Tensor) -> tuple[object, ...]:
    """Return what the names of one tensor share, as when two modules hold the same layer."""
    return tensor.data_ptr(), tensor.shape


def with_averages(tensors: Weights, model: str = "") -> dict[str, Tensor]:
    """Return the tensors with the values of their averages. ``model`` is the weights' prefix.

    What an average lacks, such as buffers or frozen layers, stays as it is. An average that cannot
    be paired with the weights keeps its own names.
    """
    averages: dict[str, dict[str, Tensor]] = defaultdict(dict)
    live: dict[str, Tensor] = {}
    for name, value in tensors.items():
        owner = _root(name).removeprefix("optimizer_states.")  # where a callback may keep one
        is_average = is_averaged(name) and not only_trains(owner)
        (averages[_root(name)] if is_average else live)[name] = value
    in_model = {model + name: value for name, value in below(live, model).items()}
    # torch's AveragedModel holds the untrained weights until its first update.
    counts = {k: v for k, v in tensors.items() if k.endswith(".n_averaged")}
    unstarted = tuple(k.removesuffix("n_averaged") for k, v in counts.items() if not v.any())
    aliases = defaultdict(list)
    for name, value in live.items():
        aliases[_identity(value)].append(name)
    result, sources = dict(live), dict[str, str]()
    for root, average in averages.items():
        pairs = _by_order(average, in_model) or counterparts(average, live, model)
        if any(value.numel() > 1 for name, value in average.items() if name not in pairs):
            result |= average
            continue
        for name, target in pairs.items():
            if name.startswith(unstarted):
                continue
            if sources.setdefault(target, root) != root and not result[target].equal(average[name]):
                raise ValueError(
                    f"the weights have two averages, {sources[target]!r} and {root!r}: "
                    "save the state dict of the one that you want"
                )
            result |= dict.fromkeys(aliases[_identity(live[target])], average[name])
    return result
