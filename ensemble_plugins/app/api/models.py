"""Using a trained model: ``load`` and ``export``."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.api.sources import Labels, open_checkpoint, open_model
from ensemble_plugins.app.engine.deploy.onnx_files import FILE, OnnxNetwork
from ensemble_plugins.app.engine.deploy.predictions import Predictor, is_finite, shortlisted
from ensemble_plugins.core.checks import check_count
from ensemble_plugins.io.arrays import pictures_in
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import Levels, expand_images, read_image, upright_rgb
from ensemble_plugins.io.progress import track

Picture = str | PathLike[str] | Image.Image | np.ndarray | torch.Tensor


def _expanded(images: Picture | Iterable[Picture]) -> list[Path | Image.Image]:
    skipped: list[str] = []
    expanded: list[Path | Image.Image] = []
    is_one = isinstance(images, str | PathLike | Image.Image | np.ndarray | torch.Tensor)
    items: Any = [images] if is_one else images
    for image in items:
        if isinstance(image, Image.Image):
            expanded.append(image)
        elif isinstance(image, np.ndarray | torch.Tensor):
            expanded += pictures_in(image)
        elif isinstance(image, str | PathLike):
            expanded += expand_images([Path(image)], skipped)
        else:
            raise TypeError(f"give paths, PIL images or arrays, not a {type(image).__name__}")
    for line in skipped:
        warnings.warn(f"skipped {line}", stacklevel=1)
    return expanded


class Model:
    """A classifier, embedder or detector, as ``load`` returns it. ``job`` says which."""

    def __init__(self, source: Path, job: str, predictor: Predictor, levels: Levels) -> None:
        self.source, self.job, self._predictor = source, job, predictor
        self._levels = levels

    def predict(
        self,
        images: Picture | Iterable[Picture],
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        keep_going: bool = False,
    ) -> list[dict[str, Any]]:
        """Return the record that the ``predict`` command prints for each image.

        Args:
            images: files, folders, PIL images, and arrays or tensors of one RGB or grey image or
                of a batch. The record of anything but a file has None as its ``path``.
            top_k: how many of the best classes to list under ``top``, or of the boxes to keep.
            threshold: the lowest score to report. A ``label`` that scores less becomes None.
                It takes the place of a multi-label classifier's own thresholds.
            keep_going: give an image that cannot be read a record with its ``error``, as the
                command does, in place of raising.
        """
        return list(self.stream(images, top_k=top_k, threshold=threshold, keep_going=keep_going))

    def stream(
        self,
        images: Picture | Iterable[Picture],
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        keep_going: bool = False,
        progress: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Yield the records of ``predict`` one at a time."""
        if top_k is not None:
            check_count("top-k", top_k)
        if threshold is not None and not math.isfinite(threshold):
            raise ValueError(f"the threshold must be a finite number, got {threshold!r}")
        if self.job == "retrieval" and (top_k, threshold) != (None, None):
            raise ValueError(f"{self.source} gives vectors, which have no top-k or threshold")
        items = _expanded(images)
        for item in track(items, "predict", len(items)) if progress else items:
            path = str(item) if isinstance(item, Path) else None
            try:
                record = self._answer(item)
            except (OSError, ValueError) as error:
                if not keep_going:
                    raise
                record = {"error": str(error)}
            if not is_finite(record):
                raise ValueError(
                    f"{self.source} gives numbers that are not finite on {item}: its training "
                    "diverged"
                )
            yield {"path": path, **shortlisted(record, top_k, threshold)}

    def _answer(self, item: Path | Image.Image) -> dict[str, Any]:
        levels = self._levels
        image = read_image(item, levels) if isinstance(item, Path) else upright_rgb(item, levels)
        try:
            return self._predictor(image)
        except Exception as error:  # the hosts' resizing steps raise anything on an odd shape
            reason = str(error).strip().partition("\n")[0]
            size = f"{image.width} x {image.height} pixels"
            raise ValueError(f"cannot predict on {item}, of {size}: {reason}") from error


def load(
    source: str | Path,
    *,
    model: str | None = None,
    labels: Labels = None,
    multi_label: bool | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    device: str | None = None,
) -> Model:
    """Open a checkpoint, an export's folder or a state dict, without running any code from it.

    Args:
        source: the file or folder. It may also be a folder of timm's ``save_for_hf``, or a name
            that starts with ``hf-hub:`` or ``local-dir:``. On a CPU, an export of ``--int8`` runs
            in 8 bits.
        model: for a state dict, the name of its timm model.
        labels: a classifier's classes in order, as a list or as a file with one on each line.
        multi_label: for a state dict, that each output is a label's own sigmoid.
        model_kwargs: for a state dict, its preprocessing and any keywords of its timm model.
        device: by default a GPU when there is one.
    """
    from ensemble_plugins.app.engine.deploy.export import read_description
    from ensemble_plugins.app.engine.runner.devices import choose_device
    from ensemble_plugins.app.engine.runner.process import restoring_process_state

    device = choose_device(device)
    source = Path(source).parent if Path(source).name == FILE else source
    with restoring_process_state():
        job, opened = open_model(Path(source), model, labels, model_kwargs, multi_label=multi_label)
        stored: dict[str, Any] = (
            read_description(opened) if isinstance(opened, Path) else {"levels": opened.levels}
        )
        onnx = []
        if isinstance(opened, Path) and stored.get("int8") and device == "cpu":
            if (
                not (path := opened / FILE).is_file()
                or file_digest(path) != stored["int8"]["sha256"]
            ):
                raise ValueError(f"{path} is missing, damaged or replaced: export again")
            onnx.append(OnnxNetwork(path))
        predictor = job_named(job).predictor(opened, device, *onnx)
        return Model(Path(source), job, predictor, stored.get("levels"))


def export(
    checkpoint: str | Path,
    out_dir: str | Path,
    *,
    model: str | None = None,
    labels: Labels = None,
    multi_label: bool | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    onnx: bool = False,
    onnx_boxes: bool = False,
    int8: bool = False,
    data: str | Path | None = None,
    signatures: bool = True,
) -> dict[str, Any]:
    """Write a model that runs without this package, and return its ``export.json``.

    Args:
        checkpoint: the trained model's file.
        out_dir: a new or empty folder.
        model: for a state dict, as for ``load``. So are the next three keywords.
        onnx: also writes and checks ``model.onnx``.
        onnx_boxes: writes a detector's ``model.onnx``, from an image to its boxes.
        int8: writes ``model.onnx`` in 8 bits, if that is faster and within a point on ``data``.
        data: the labelled images on which to choose and check that.
        signatures: with False the weights do not say which images they trained on, so a run that
            starts from them may be scored on those.
    """
    from ensemble_plugins.app.engine.deploy.export import export
    from ensemble_plugins.app.engine.runner.process import restoring_process_state

    if int8 != (data is not None):
        raise ValueError("--int8 is checked on your images: give it together with --data DIR")
    with restoring_process_state():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        trained = open_checkpoint(
            Path(checkpoint), model, labels, model_kwargs, multi_label=multi_label
        )
        job, boxes = job_named(trained.job), None
        if onnx_boxes:
            if trained.job != "detection":
                raise ValueError(f"--onnx-boxes is for a detector: use --onnx for {trained.path}")
            from ensemble_plugins.app.jobs.detection.export import onnx_boxes as writer

            boxes = writer.write_onnx_boxes
        writers: dict[str, Any] = {"write_boxes": boxes}
        if data is not None:
            from ensemble_plugins.app.engine.deploy.int8 import write_int8
            from ensemble_plugins.app.engine.timm_job import timm_job

            writers["write_int8"] = partial(write_int8, timm_job(job, "--int8"), Path(data))
        return export(job, trained, Path(out_dir), onnx=onnx, signatures=signatures, **writers)
