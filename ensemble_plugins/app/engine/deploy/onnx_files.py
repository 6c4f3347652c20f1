"""Writing a network as ONNX, quantising it, and running it under ONNX Runtime."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.io.atomic import to_json

FILE = "model.onnx"
_FOR_RANGES = 64
INT8_METHODS = ("dynamic", "static", "static_dense")
"""Matrix products alone, scaled at run time; every layer; all but the depthwise and first ones."""


@contextmanager
def _unlogged() -> Iterator[None]:
    """These libraries log much, and to the root logger, which that would set up."""
    before = logging.root.manager.disable
    logging.root.addHandler(handler := logging.NullHandler())
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
        logging.root.removeHandler(handler)


class OnnxNetwork(nn.Module):
    """Runs a file on the CPU, by default on all cores. Of several outputs it returns a list."""

    def __init__(self, path: Path, threads: int = 0) -> None:
        import onnxruntime

        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # From bytes, so that the file cannot name another.
        self.session = onnxruntime.InferenceSession(
            path.read_bytes(), options, ["CPUExecutionProvider"]
        )

    def forward(self, images: Tensor) -> Any:
        arrays = self.session.run(None, {"input": images.contiguous().cpu().numpy()})
        return torch.from_numpy(arrays[0]) if len(arrays) == 1 else [*map(torch.from_numpy, arrays)]


def write_onnx(
    network: nn.Module,
    inputs: Tensor,
    path: Path,
    outputs: Sequence[str] | None = None,
    facts: Mapping[str, Any] | None = None,
) -> None:
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    names: dict[str, Any] = {"input_names": ["input"], "output_names": outputs}
    with _unlogged(), torch.no_grad():
        program = torch.onnx.export(
            network, (inputs,), **names, dynamic_shapes=shapes, dynamo=True, verbose=False
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name folders of this machine
    program.model.metadata_props.update({k: to_json(value) for k, value in (facts or {}).items()})
    program.save(path, external_data=False)


def quantise(source: Path, target: Path, method: str, images: Tensor) -> None:
    """Write the model in 8 bits. A sample of ``images`` sets the ranges of a static method."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]  # which the quantiser would contradict
    with _unlogged():
        if method == "dynamic":
            return quantization.quantize_dynamic(
                model, target, ["MatMul", "Gemm"], per_channel=True
            )
        convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
        grouped = [
            n for n in convolutions if any(a.name == "group" and a.i > 1 for a in n.attribute)
        ]
        dense = {
            "op_types_to_quantize": ["Conv", "Gemm", "Add", "Relu"],
            "nodes_to_exclude": [node.name for node in convolutions[:1] + grouped],
        }
        sample = images[:: math.ceil(len(images) / _FOR_RANGES)]
        batches = ({"input": batch.numpy()} for batch in sample.split(8))
        quantization.quantize_static(
            model,
            target,
            SimpleNamespace(get_next=partial(next, batches, None)),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            **dense if method == "static_dense" else {},
        )
