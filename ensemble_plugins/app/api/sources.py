"""Opening what a user gives as a model: a checkpoint, an export, a state dict, or timm's own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.io.formats import local_path
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.rows import read_rows
from ensemble_plugins.teachers import timm_sources

if TYPE_CHECKING:
    from ensemble_plugins.app.engine.checkpoints.own_model import OwnModel

Labels = str | PathLike[str] | Sequence[str] | None


def _class_names(labels: str | PathLike[str] | Sequence[str]) -> list[str]:
    is_file = isinstance(labels, str | PathLike)
    given: Any = labels
    names = [row.text for row in read_rows(Path(given))] if is_file else [*map(str, given)]
    if not names:
        raise ValueError("--labels names no class: list each on a line of its own")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"--labels has {name!r} {count:,} times: list each class once, in order")
    return names


def _refuse_description(path: Path, *given: object) -> None:
    if any(given):
        raise ValueError(
            f"{path} already says which model it is: drop --model, --model-kwargs and --labels"
        )


def _refuse_other_kind(path: Path, multi_label: bool | None, *, is_so: bool) -> None:
    if multi_label not in (None, is_so):
        flag = "--multi-label" if multi_label else "--no-multi-label"
        raise ValueError(f"{path} is {'a' if is_so else 'no'} multi-label classifier: drop {flag}")


def _stored_by_timm(source: str) -> tuple["OwnModel", dict[str, Any]]:
    """Return a model in one of timm's own formats, and the ``meta`` of its classes."""
    from timm.data import resolve_input_data_config

    from ensemble_plugins.app.engine.checkpoints.own_model import OwnModel

    config = timm_sources.stored_config(source)
    with torch.random.fork_rng([]):
        network = timm_sources.open_network(source)
    built_with = config.get("model_args") or {}
    sized = {"img_size": built_with.pop("img_size")} if "img_size" in built_with else {}
    weights = Checkpoint(Path(source), dict(network.state_dict()))
    keywords = built_with | resolve_input_data_config(network)
    own = OwnModel.read(weights, config["architecture"], keywords)
    own.kwargs |= sized  # a ViT that takes any size still has positions for one
    classes = timm_sources.label_names(network.pretrained_cfg)
    meta: dict[str, Any] = {"dataset_meta": {"classes": classes}}
    if thresholds := config.get("thresholds"):  # a multi-label export, without its export.json
        fitted = dict(zip(classes, thresholds, strict=True))
        meta |= {"multi_label": True, "calibration": {"thresholds": fitted}}
    return own, meta


def open_checkpoint(
    path: Path,
    model: str | None = None,
    labels: Labels = None,
    model_kwargs: Mapping[str, Any] | None = None,
    job: str | None = None,
    *,
    multi_label: bool | None = None,
) -> Checkpoint:
    """Read a checkpoint, a model in timm's own format, or a state dict of the timm model ``model``.

    A state dict is read for ``job`` if that is given, and else as what its layers look like.
    """
    own, meta = None, dict[str, Any]()
    if source := timm_sources.timm_source(path):
        _refuse_description(path, model, model_kwargs)
        own, meta = _stored_by_timm(source)
    elif (checkpoint := Checkpoint.read(path)).config:
        _refuse_description(path, model, labels, model_kwargs)
    elif {"arch", "args"} <= checkpoint.content.keys():  # timm's train.py stores no class names
        _refuse_description(path, model, model_kwargs)
    elif model:
        from ensemble_plugins.app.engine.checkpoints.own_model import OwnModel  # imports timm
        from ensemble_plugins.app.engine.data.trained_on import record_of

        own, meta = OwnModel.read(checkpoint, model, model_kwargs or {}), record_of(checkpoint)
    elif model_kwargs:
        raise ValueError("--model-kwargs describes the model that --model names: give both")
    if own:
        from ensemble_plugins.app.engine.timm_job import timm_job

        job = job or ("classification" if labels or multi_label else own.job)
        checkpoint = timm_job(job_named(job), "--model").from_own_model(own).with_meta(**meta)
        stated = ", ".join(f"{key}={value}" for key, value in own.data_config.items())
        say(f"{path} is read as {own.name} for {checkpoint.job}, with {stated}")
    if multi_label and not checkpoint.config and checkpoint.job == "classification":
        checkpoint = checkpoint.with_meta(multi_label=True)
    _refuse_other_kind(path, multi_label, is_so=checkpoint.multi_label)
    if labels is None:
        return checkpoint
    return checkpoint.with_meta(dataset_meta={"classes": _class_names(labels)})


def open_model(
    path: Path,
    model: str | None = None,
    labels: Labels = None,
    model_kwargs: Mapping[str, Any] | None = None,
    job: str | None = None,
    *,
    multi_label: bool | None = None,
) -> tuple[str, Checkpoint | Path]:
    """Return the model's job, and its checkpoint or else its export's folder."""
    from ensemble_plugins.app.engine.deploy.export import read_description

    if local_path(path).is_dir() and not timm_sources.timm_source(path):
        path = local_path(path)
        _refuse_description(path, model, labels, model_kwargs)
        description = read_description(path)
        _refuse_other_kind(path, multi_label, is_so=bool(description.get("multi_label")))
        return description["job"], path
    checkpoint = open_checkpoint(path, model, labels, model_kwargs, job, multi_label=multi_label)
    return checkpoint.job, checkpoint
