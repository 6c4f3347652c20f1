"""Merging networks of one architecture by averaging their weights."""

import copy
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.core.modes import forget_cached_weights

State = Mapping[str, Tensor]
Model = TypeVar("Model", bound=nn.Module)

# Independent draws of n weights correlate by about 1 / √n, so smaller layers prove nothing.
_LEAST_WEIGHTS, _LEAST_CORRELATION = 256, 0.2


def _numbered(states: Sequence[State]) -> list[str]:
    return [f"model {number}" for number in range(len(states))]


def check_shapes(states: Sequence[State], names: Sequence[str] | None = None) -> None:
    """Refuse weights that are not those of one architecture, or are not finite."""
    check_count("the number of models", len(states))
    names, first = names or _numbered(states), states[0]
    for name, state in zip(names, states, strict=True):
        fault = None
        if odd := sorted(first.keys() ^ state.keys()):
            fault = f"only one of them has {odd[0]}"
        elif key := next((key for key in first if first[key].shape != state[key].shape), None):
            fault = f"{key} has the shapes {tuple(first[key].shape)} and {tuple(state[key].shape)}"
        if fault:
            raise ValueError(
                f"{names[0]} and {name} are different architectures ({fault}), "
                "so their weights cannot be averaged: distil them"
            )
        if key := next((key for key, value in state.items() if value.isnan().any()), None):
            raise ValueError(f"{name} has NaN in {key}, so its training diverged: leave it out")


def _correlation(first: Tensor, second: Tensor) -> float:
    pair = torch.stack([first.flatten(), second.to(first.device).flatten()])
    return pair.float().corrcoef()[0, 1].nan_to_num(1).item()  # a constant layer says nothing


def check_starts(
    states: Sequence[State], names: Sequence[str] | None = None, least_layers: int = 2
) -> None:
    """Refuse models that were not trained from the same initial weights.

    Such networks order their channels differently, and their mean computes nothing useful. The
    median over the layers decides, since each fine-tuned model may have a new, random last layer.
    """
    names, first = names or _numbered(states), states[0]
    layers = [
        key
        for key, value in first.items()
        if value.is_floating_point() and value.ndim > 1 and value.numel() >= _LEAST_WEIGHTS
    ]
    if len(layers) < least_layers:
        return
    for name, state in zip(names[1:], states[1:], strict=True):
        typical = statistics.median_high(_correlation(first[key], state[key]) for key in layers)
        if typical < _LEAST_CORRELATION:
            raise ValueError(
                f"{names[0]} and {name} come from unrelated starts, or have drifted too far apart "
                f"(their weights correlate by {typical:.2f}), so their mean would be of no use: "
                "train them from one checkpoint, or distil them"
            )


def mean_state(states: Sequence[State]) -> dict[str, Tensor]:
    """Return the mean of each tensor. Counters and other whole numbers are the first's.

    >>> mean_state([{"w": torch.tensor([1.0, 5.0])}, {"w": torch.tensor([3.0, 5.0])}])
    {'w': tensor([2., 5.])}
    """
    means = {}
    for key, first in states[0].items():
        if first.is_floating_point() and not all(first.equal(s[key].to(first)) for s in states):
            precise = torch.promote_types(first.dtype, torch.float32)
            total = sum(state[key].to(first.device, precise) for state in states)
            first = torch.div(total, len(states)).to(first.dtype)
        means[key] = first.clone()  # so a frozen layer keeps its exact values
    return means


def greedy_choice(
    alone: Sequence[float], score: Callable[[list[int]], float]
) -> tuple[list[int], float]:
    """Try members from the best down, and keep each that does not lower the score of their mean.

    Returns the members kept and that score, which is at least the highest of ``alone``.

    >>> greedy_choice([1, 3, 2], lambda kept: 0 if 2 in kept else 4)
    ([1, 0], 4)
    """
    first, *others = sorted(range(len(alone)), key=lambda member: -alone[member])
    kept, best = [first], alone[first]
    for member in others:
        if (value := score([*kept, member])) >= best:
            kept, best = [*kept, member], value
    return kept, best


def newest_share(steps: int, span: float, interval: int = 1) -> float:
    """Return the share of the newest weights in an average over time, after ``steps`` steps.

    The average looks back about ``span`` of the steps so far, however long the run is. At 1 it is
    the plain mean of the run.

    >>> newest_share(3, span=1)
    0.25
    """
    return interval / (span * steps + interval)


@torch.no_grad()
def measure_statistics(
    model: nn.Module, batches: Iterable[Any], run: Callable[[Any], Any], *, as_set: bool = False
) -> None:
    """Measure batch norm's statistics again, by calling ``run`` on each batch.

    A layer that the model keeps frozen in training stays as it is, and dropout is off. torch's
    ``update_bn`` does neither. With ``as_set``, every layer that is now in eval mode is frozen.
    """
    modes = {module: module.training for module in model.modules()}
    if not as_set:
        model.train()
    momenta = {
        module: module.momentum
        for module in model.modules()
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
    }
    try:
        model.eval()
        batches = iter(batches if momenta else ())
        first = list(itertools.islice(batches, 1))
        if momenta and not first:
            raise ValueError("there is no batch to measure batch norm's statistics on")
        for layer in momenta:
            layer.training = True
        for number, batch in enumerate(itertools.chain(first, batches), 1):
            for layer in momenta:  # the plain mean. A layer that is not run keeps what it has
                layer.momentum = 1 / number
            run(batch)
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        for module, mode in modes.items():
            module.training = mode


def _class_names(model: nn.Module) -> list[str]:
    return list(getattr(model, "pretrained_cfg", {}).get("label_names") or ())


def _check_preprocessing(models: Sequence[nn.Module]) -> None:
    """Refuse timm models whose ``pretrained_cfg`` asks for other inputs."""
    configs = [getattr(model, "pretrained_cfg", {}) for model in models]
    for key in ("mean", "std", "input_size", "crop_pct", "crop_mode", "interpolation"):
        given = [(number, config[key]) for number, config in enumerate(configs) if key in config]
        stated = [(n, tuple(v) if isinstance(v, list) else v) for n, v in given if v is not None]
        for (first, ours), (second, theirs) in itertools.pairwise(stated):
            if ours != theirs:
                raise ValueError(
                    f"model {first} and model {second} prepare their images differently ({key} is "
                    f"{ours} and {theirs}), so their weights cannot be averaged: distil them"
                )


def check_classes(classes: Sequence[Sequence[str]], names: Sequence[str]) -> None:
    """Refuse models whose outputs mean different things. An empty list says nothing."""
    known = [(name, list(own)) for name, own in zip(names, classes, strict=True) if own]
    for (first, ours), (name, theirs) in itertools.pairwise(known):
        if odd := sorted(set(ours) ^ set(theirs)):
            raise ValueError(
                f"{first} and {name} have other classes (only one has {odd[0]!r}): "
                "merge models that were trained on the same classes"
            )
        if ours != theirs:
            raise ValueError(
                f"{first} and {name} have their classes in another order: "
                "train them with one list of classes"
            )


def average(
    models: Sequence[Model],
    loader: Iterable[Any] | None = None,
    score: Callable[[Model], float] | None = None,
) -> Model:
    """Return a new model with the mean of the models' weights. The inputs are left untouched.

    Args:
        models: of the same architecture, and fine-tuned from the same initial weights.
        loader: batches of images, or of tuples that begin with them, on which batch norm's
            statistics are measured again. Without it they are averaged too.
        score: a model's score on validation data, higher for a better one. With it, a model is
            added only if the score does not fall (a greedy model soup), so the result scores at
            least as well as the best model.
    """
    models = list(models)
    states = [model.state_dict() for model in models]
    check_shapes(states)
    check_classes([_class_names(model) for model in models], _numbered(states))
    check_starts(states)
    _check_preprocessing(models)
    if score and loader is not None and iter(loader) is loader:
        loader = list(loader)  # each trial reads it again

    def mean_of(members: Sequence[int], *, measure: bool = True) -> Model:
        mean = copy.deepcopy(models[members[0]])
        mean.load_state_dict(mean_state([states[member] for member in members]))
        forget_cached_weights(mean)

        def run(batch: Any) -> None:
            images = batch[0] if isinstance(batch, list | tuple) else batch
            mean(images.to(next(iter(mean.state_dict().values())).device))

        if measure and loader is not None:
            measure_statistics(mean, loader, run)
        return mean

    if score is None:
        return mean_of(range(len(models)))
    trials: dict[tuple[int, ...], Model] = {}
    alone = [float(score(copy.deepcopy(model))) for model in models]
    best = max(alone)

    def try_out(members: list[int]) -> float:
        nonlocal best, trials
        mean = mean_of(members)
        if (value := float(score(mean))) >= best:  # a shuffled loader would not give it twice
            best, trials = value, {tuple(members): mean}
        return value

    kept, _ = greedy_choice(alone, try_out)
    return trials[tuple(kept)] if len(kept) > 1 else mean_of(kept, measure=False)
