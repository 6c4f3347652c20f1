"""Exporting a checkpoint, and proving that the export computes the same."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ensemble_plugins import __version__
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.job import Job
from ensemble_plugins.io.atomic import require_unused, staged, write_json

FORMAT_VERSION = 1
TOLERANCE = 1e-4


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
    torch.export.save(program, folder / "model.pt2")
    inputs = _other_batch(inputs)
    loaded = torch.export.load(folder / "model.pt2").module()
    return largest_difference(network(inputs), loaded(inputs))


def _export_onnx(network: nn.Module, inputs: Tensor, path: Path) -> float:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.onnx.export(
        network,
        (inputs,),
        path,
        input_names=["input"],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
        dynamo=True,
        external_data=False,
        verbose=False,
    )
    inputs = _other_batch(inputs)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return largest_difference(network(inputs), session.run(None, {"input": inputs.numpy()}))


@torch.no_grad()
def export(job: Job, checkpoint: Checkpoint, folder: Path, *, onnx: bool) -> dict[str, Any]:
    """Write the export into ``folder``, which must be new or empty, and describe it."""
    require_unused(folder)
    with staged(folder) as scratch:
        scratch.mkdir()
        differences = {"host": job.export(checkpoint, scratch)}
        if onnx:
            differences["onnx"] = _export_onnx(*job.deployed(checkpoint), scratch / "model.onnx")
        for target, difference in differences.items():
            if not difference <= TOLERANCE:
                raise ValueError(
                    f"the {target} export differs from {checkpoint.path} by {difference:.2g}, "
                    "so nothing was written. Check that training did not diverge"
                )
        description = {
            "format_version": FORMAT_VERSION,
            "ensemble_plugins_version": __version__,
            "job": checkpoint.job,
            "files": sorted(path.name for path in scratch.iterdir()),
            "largest_difference": differences,
        }
        write_json(scratch / "export.json", description)
    return description
