"""All that merging knows of a job: the functions of the adapter's ``merging`` module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mmengine import Config

from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.job import Job


def described(checkpoint: Checkpoint, config: Config, state_dict: Any, **meta: Any) -> Checkpoint:
    """Return a checkpoint, in memory, of other weights under another config."""
    meta = {**checkpoint.meta, "cfg": config.pretty_text, **meta}
    return Checkpoint(checkpoint.path, {"meta": meta, "state_dict": state_dict})


def adopt(checkpoint: Checkpoint, config: Config | None, classes: Sequence[str]) -> Checkpoint:
    """Describe a bare state dict by ``config``. A checkpoint that describes itself is kept."""
    if checkpoint.config:
        return checkpoint
    if config is None:
        raise ValueError(f"{checkpoint.path} does not say which model it belongs to: pass --config")
    return described(checkpoint, config, checkpoint.state_dict, dataset_meta={"classes": classes})


@dataclass(frozen=True)
class Merger:
    """An adapter must have the first three, and may have the others."""

    model_of: Callable[[Checkpoint], Any]
    """Returns the Runner's model with its weights, in eval mode."""
    combine: Callable[[Sequence[list[Any]]], list[Any]]
    """Turns each member's ``test_step`` result for one batch into the true ensemble's."""
    teach: Callable[..., None]
    """Makes a student's loss distil from a list of teachers, with the job's own keywords."""

    adopt: Callable[[Checkpoint, Config | None, Sequence[str]], Checkpoint] = adopt
    """Rewrites a host's checkpoint as one of ours, given any config and the data's classes."""
    without_branches: Callable[[Config], Config] = lambda config: config
    """Returns the config of one member, where the config's model holds several."""
    branches_of: Callable[[Checkpoint], list[Checkpoint]] = lambda checkpoint: [checkpoint]
    """Returns the members that a trained model holds."""
    branch_out: Callable[[Checkpoint, Config], Checkpoint] = lambda checkpoint, _: checkpoint
    """Grows the branches of the config's model from one member."""
    calibrate: Callable[[Checkpoint, float | list[Any]], Checkpoint] | None = None
    """Folds a temperature into the weights: a given one, or the best for ``test_step`` results."""
    drawn_at_random: tuple[str, ...] = ()
    """Prefixes of weights that cannot be averaged across starts, even on one backbone."""


def merger_of(job: Job) -> Merger:
    names = [field.name for field in fields(Merger) if hasattr(job.merging, field.name)]
    return Merger(**{name: getattr(job.merging, name) for name in names})
