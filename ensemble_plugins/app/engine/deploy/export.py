"""Exporting a checkpoint, and proving that the export computes the same."""

import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ensemble_plugins import __version__
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.load_from import start_file
from ensemble_plugins.app.engine.data.trained_on import record_of
from ensemble_plugins.app.engine.deploy.latency import file_milliseconds, latency_of, timed_as
from ensemble_plugins.app.engine.deploy.onnx_files import FILE, OnnxNetwork, write_onnx
from ensemble_plugins.app.engine.deploy.portable import follow_input_device
from ensemble_plugins.app.engine.deploy.predictions import record_difference
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.io.atomic import require_unused, staged, write_json
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.formats import JOBS, is_bare_embedder
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.weights import add_meta

FORMAT_VERSION, MULTI_LABEL_VERSION = 1, 2
"""A reader of version 1 would put a multi-label classifier's outputs through a softmax."""
TOLERANCE = 1e-4
DESCRIPTION = "export.json"
_WEIGHTS = ("model.safetensors", "model.pth", "model.pt2")


def largest_difference(expected: Any, actual: Any) -> float:
    """Compare two outputs of any nesting, relative to the largest value where that exceeds 1."""
    pairs = zip(tree_leaves(expected), tree_leaves(actual), strict=True)
    gaps = [(a - torch.as_tensor(b)).abs().max() / a.abs().max().clamp(min=1) for a, b in pairs]
    return torch.stack(gaps).max().item()


def _other_batch(inputs: Tensor) -> Tensor:
    return torch.cat([inputs, -inputs[:1]])


def write_program(network: nn.Module, inputs: Tensor, folder: Path) -> float:
    """Write ``model.pt2``, which torch alone can run, and return its largest difference."""
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(network, (inputs,), dynamic_shapes=shapes)
    follow_input_device(program)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which names folders of this machine
    torch.export.save(program, buffer := io.BytesIO())  # on a full disk, torch's writer aborts
    (folder / "model.pt2").write_bytes(buffer.getbuffer())
    inputs = _other_batch(inputs)
    loaded = torch.export.load(folder / "model.pt2").module()
    return largest_difference(network(inputs), loaded(inputs))


def _export_onnx(job: Job, checkpoint: Checkpoint, path: Path) -> float:
    network, inputs = job.deployed(checkpoint)
    outputs, facts = job.onnx_description(checkpoint)
    facts |= {"levels": checkpoint.levels} if checkpoint.levels else {}
    write_onnx(network, inputs, path, outputs, facts)
    inputs = _other_batch(inputs)
    return largest_difference(network(inputs), OnnxNetwork(path)(inputs))


def _photo() -> Image.Image:
    """Return a portrait that is not square, read from a JPEG file that holds it on its side."""
    from skimage.data import astronaut

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = Image.fromarray(astronaut()[:320, 100:340]).transpose(Image.Transpose.ROTATE_90)
    with tempfile.TemporaryDirectory() as folder, staged(Path(folder, "photo.jpg")) as path:
        stored.save(path, exif=exif)
        return read_image(path)


def _image_difference(job: Job, checkpoint: Checkpoint, folder: Path) -> dict[str, float]:
    """Send a photo through the checkpoint and the export, each with its own preprocessing."""
    if is_bare_embedder(checkpoint.content):
        return {}
    try:
        predictors = [job.predictor(source, "cpu") for source in (checkpoint, folder)]
    except NotImplementedError:  # a network whose input is no photo
        return {}
    photo = _photo()
    return {"image": record_difference(*(predict(photo) for predict in predictors))}


def read_description(folder: Path) -> dict[str, Any]:
    """Return an export's ``export.json``, once its version and its weights' checksums hold."""
    path = folder / DESCRIPTION
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {DESCRIPTION}: give a checkpoint such as final.pth, "
            "or a folder that `export` wrote"
        )
    try:
        description = json.loads(path.read_bytes())
        version, job = description["format_version"], description.get("job")
        digests = dict(description.get("sha256", {}))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}): export again") from None
    known = MULTI_LABEL_VERSION if description.get("multi_label") else FORMAT_VERSION
    if version != known or job not in JOBS:
        raise ValueError(
            f"{folder} is a {job} export of format version {version!r}, and this release reads "
            f"version {known}: upgrade ensemble-plugins"
        )
    for name in digests.keys() & _WEIGHTS:
        if not (folder / name).is_file() or file_digest(folder / name) != digests[name]:
            raise ValueError(f"{folder / name} is missing, damaged or replaced: export again")
    return description


def _require_close(differences: dict[str, float], checkpoint: Checkpoint) -> None:
    for target, difference in differences.items():
        if not difference <= TOLERANCE:
            raise ValueError(
                f"the {target} export differs from {checkpoint.path} by {difference:.2g}, "
                "so nothing was written. Check that training did not diverge"
            )


@torch.no_grad()
def export(
    job: Job,
    checkpoint: Checkpoint,
    folder: Path,
    *,
    onnx: bool,
    write_boxes: Callable[[Checkpoint, Path], float] | None = None,
    write_int8: Callable[[Checkpoint, Path], dict[str, Any]] | None = None,
    signatures: bool = True,
) -> dict[str, Any]:
    """Write the export into ``folder``, which must be new or empty, and describe it.

    ``write_boxes`` writes an ONNX model from an image to boxes, and returns its difference.
    ``write_int8`` quantises an ONNX model in place, and returns what it measured.
    """
    require_unused(folder)
    if onnx and write_boxes:
        raise ValueError("--onnx and --onnx-boxes both write model.onnx: choose one")
    with staged(folder) as scratch:
        scratch.mkdir()
        differences = {"host": job.export(checkpoint, scratch)}
        _require_close(differences, checkpoint)
        if signatures and (record := record_of(checkpoint)):
            add_meta(start_file(str(scratch)), record)
        if onnx or write_int8:
            differences["onnx"] = _export_onnx(job, checkpoint, scratch / FILE)
        elif write_boxes:
            differences["onnx"] = write_boxes(checkpoint, scratch / FILE)
        _require_close(differences, checkpoint)
        int8 = write_int8(checkpoint, scratch / FILE) if write_int8 else None
        latency: dict[str, Any] | None
        if int8:
            latency = {"milliseconds": int8["milliseconds"], "timed_as": timed_as("cpu")}
        elif onnx:
            taken = file_milliseconds(scratch / FILE, job.deployed(checkpoint)[1])
            latency = {"milliseconds": taken, "timed_as": timed_as("cpu")}
        else:
            latency = latency_of(job, checkpoint, "cpu")
        files = sorted(path for path in scratch.iterdir() if path.is_file())
        description = {
            "format_version": FORMAT_VERSION,
            "ensemble_plugins_version": __version__,
            "job": checkpoint.job,
            "levels": checkpoint.levels,
            "files": [path.name for path in files],
            "sha256": {path.name: file_digest(path) for path in files if path.name in _WEIGHTS},
            "largest_difference": differences,
            "latency": latency,
            **({"int8": int8} if int8 else {}),
        }
        if checkpoint.multi_label:
            description |= {"format_version": MULTI_LABEL_VERSION, "multi_label": True}
        write_json(scratch / DESCRIPTION, description)
        differences |= _image_difference(job, checkpoint, scratch)
        _require_close(differences, checkpoint)
        write_json(scratch / DESCRIPTION, description)
        for path in files:  # safetensors writes for the owner alone, whatever the umask
            path.chmod((scratch / DESCRIPTION).stat().st_mode & 0o777)
    return description
