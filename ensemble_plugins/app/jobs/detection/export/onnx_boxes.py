"""Writing the ONNX model from an image to boxes, and checking it against mmdet."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.detection.export import stock
from ensemble_plugins.app.jobs.detection.export.onnx_graphs import Detect, Prepare
from ensemble_plugins.detection.heads import STOCK_HEADS

_BETWEEN = ["pixels", "limits", "factors"]
_OUTPUTS = ["boxes", "scores", "labels"]
_CHECKED_SIZES = ((200, 150), (131, 307), (400, 40))


def _trace(
    module: nn.Module, inputs: dict[str, Tensor], axes: tuple[int, ...], outputs: list[str]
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


def _chained(prepare: Prepare, detect: Detect) -> onnx.ModelProto:
    """Return one model, whose last initializer is the threshold on scores."""
    image = torch.zeros(480, 640, 3, dtype=torch.uint8)
    first = _trace(prepare, {"image": image}, (0, 1), _BETWEEN)
    pixels, *sizes = prepare(image)
    fixed = pixels.shape == prepare(image[:, :20])[0].shape == prepare(image[:20])[0].shape
    # The tracer takes a side of 1 for a constant, so even the coarsest map must have more.
    pixels = torch.zeros(pixels.shape if fixed else (1, 3, 896, 1792))
    inputs = dict(zip(_BETWEEN, [pixels, *sizes], strict=True)) | {"score_thr": torch.zeros(())}
    second = _trace(detect, inputs, () if fixed else (2, 3), _OUTPUTS)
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


def _checked(model: onnx.ModelProto, detector: Any, steps: Any) -> float:
    """Compare with no threshold on scores, since a trained detector finds nothing in noise."""
    detector.bbox_head.test_cfg["score_thr"] = 0
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(_with_threshold(model, 0), providers=providers)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype="uint8"))
    differences = []
    for size in _CHECKED_SIZES:
        rgb = np.asarray(noise.resize(size))
        actual = session.run(None, {"image": rgb})
        differences.append(_difference(stock.detect(detector, steps, rgb), actual, max(size)))
    return max(differences)


@torch.no_grad()
def write_onnx_boxes(checkpoint: Checkpoint, path: Path) -> float:
    """Write the model, and return its largest difference from mmdet over the checked images."""
    detector, steps = stock.stock_detector(checkpoint), stock.image_steps(checkpoint)
    detect = Detect(detector, list(STOCK_HEADS.values())).eval()
    prepare = Prepare(steps.transforms, detector.data_preprocessor).eval()
    threshold = detect.settings.get("score_thr", 0)
    try:
        model = _chained(prepare, detect)
        difference = _checked(model, detector, steps)
    except Exception as error:  # neither torch nor onnxruntime has one class for its refusals
        reason = str(error).strip().partition("\n")[0][:200]
        raise ValueError(
            f"the network of {checkpoint.path} cannot be converted for images of any size "
            f"({reason}): use --onnx, which takes one size"
        ) from error
    onnx.helper.set_model_props(model, {"classes": json.dumps(checkpoint.classes)})
    path.write_bytes(_with_threshold(model, threshold))
    return difference
