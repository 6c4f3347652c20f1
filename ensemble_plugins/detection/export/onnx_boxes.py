"""Writing the ONNX model from an image to boxes, and checking it against mmdet."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from ensemble_plugins.detection.export import stock
from ensemble_plugins.detection.export.onnx_graphs import Detect, Prepare
from ensemble_plugins.detection.heads import STOCK_HEADS
from ensemble_plugins.engine.checkpoint import Checkpoint

_BETWEEN = ["pixels", "limits", "factors"]
_OUTPUTS = ["boxes", "scores", "labels"]
_CHECKED_SIZES = ((200, 150), (131, 307))


def _trace(
    module: nn.Module, inputs: dict[str, Tensor], axes: tuple[int, int], outputs: list[str]
) -> onnx.ModelProto:
    """Convert a module whose first input may have any height and width, on ``axes``."""
    shapes: Any = [dict.fromkeys(axes, torch.export.Dim.AUTO), *[None] * (len(inputs) - 1)]
    # Traced apart from the conversion, during which mmdet takes branches that no longer work.
    program = torch.export.export(
        module, tuple(inputs.values()), dynamic_shapes=shapes, strict=False
    )
    names: Any = {"input_names": list(inputs), "output_names": outputs}
    converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    assert converted is not None
    model = converted.model_proto
    del model.graph.value_info[:]  # the two graphs give different sizes the same names
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model


def _name_axes(value: onnx.ValueInfoProto, *names: str) -> None:
    for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
        axis.dim_param = name


def _joined(prepare: Prepare, detect: Detect) -> onnx.ModelProto:
    """Return one model, whose last initializer is the threshold on scores."""
    image = torch.zeros(480, 640, 3, dtype=torch.uint8)
    first = _trace(prepare, {"image": image}, (0, 1), _BETWEEN)
    pixels, *sizes = prepare(image)
    inputs = dict(zip(_BETWEEN, [pixels.contiguous(), *sizes], strict=True))
    second = _trace(detect, inputs | {"score_thr": torch.zeros(())}, (2, 3), _OUTPUTS)
    first = onnx.compose.add_prefix(first, "prepare/", rename_inputs=False)
    model = onnx.compose.merge_models(first, second, [(f"prepare/{n}", n) for n in _BETWEEN])
    del model.graph.input[1:]
    model.graph.initializer.add()
    _name_axes(model.graph.input[0], "height", "width")
    for output in model.graph.output:
        _name_axes(output, "detections")
    return model


def _with_threshold(model: onnx.ModelProto, threshold: float) -> bytes:
    value = onnx.numpy_helper.from_array(np.array(threshold, np.float32), "score_thr")
    model.graph.initializer[-1].CopyFrom(value)
    return model.SerializeToString()


def _difference(expected: Any, actual: list[np.ndarray], side: int) -> float:
    """Return the median distance from mmdet's detections to the nearest of the model's.

    Between scores that tie, rounding decides which box NMS keeps, so the largest means nothing.
    """
    boxes, scores, labels = map(torch.from_numpy, actual)
    if not len(expected) or not len(scores):
        return 0.0 if len(expected) == len(scores) else math.inf
    gaps = (expected.bboxes[:, None] - boxes).abs().amax(2) / side
    gaps = gaps.maximum((expected.scores[:, None] - scores).abs())
    return gaps.masked_fill(expected.labels[:, None] != labels, 1).amin(1).median().item()


@torch.no_grad()
def write_onnx_boxes(checkpoint: Checkpoint, path: Path) -> float:
    """Write the model, and return its largest difference from mmdet over the checked images."""
    detector, steps = stock.stock_detector(checkpoint), stock.image_steps(checkpoint)
    detect = Detect(detector, list(STOCK_HEADS.values())).eval()
    prepare = Prepare(steps.transforms, detector.data_preprocessor).eval()
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        model = _joined(prepare, detect)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise ValueError(
            f"the network of {checkpoint.path} cannot be converted for images of any size "
            f"({reason}): use --onnx, which takes one size"
        ) from error
    finally:
        log.setLevel(level)
    onnx.helper.set_model_props(model, {"classes": json.dumps(checkpoint.classes)})
    path.write_bytes(_with_threshold(model, detect.settings.get("score_thr", 0)))

    # Checked with no threshold, since a trained detector finds nothing in noise.
    detect.settings["score_thr"] = 0
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(_with_threshold(model, 0), providers=providers)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype="uint8"))
    images = [np.asarray(noise.resize(size)) for size in _CHECKED_SIZES]
    return max(
        _difference(
            stock.detect(detector, steps, rgb), session.run(None, {"image": rgb}), max(rgb.shape)
        )
        for rgb in images
    )
