"""Running a ``model.pt2`` as data.

``torch.export.load`` unpickles parts of the file and executes others as Python. This reads only the
list of operators and the tensors, and calls nothing but torch's own operators on tensors.
"""

import io
import json
import operator
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn

# The numbers that torch's schema gives these.
_DTYPES = {
    **{1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64},
    **{6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16},
}
_ENUMS: dict[str, dict[int, Any]] = {
    "as_scalar_type": _DTYPES,
    "as_layout": {7: torch.strided},
    "as_memory_format": {
        1: torch.contiguous_format,
        2: torch.channels_last,
        4: torch.preserve_format,
    },
}
_LITERALS = {f"as_{kind}{s}" for kind in ("int", "bool", "string") for s in ("", "s")}
_ON_SIZES = ("add", "sub", "mul", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
# The public operators that reach a file, or memory outside a tensor. Private ones are all refused,
# apart from those that a plain model's trace holds.
_REFUSED = re.compile(
    r"from_file|save|set(_|_data)?|resize(_as)?_?"
    r"|_(?!(to_copy|unsafe_view|softmax|upsample_\w+|_i?(and|x?or|[lr]shift)__)$).*"
)
_CHECKS = ("_assert_", "sym_constrain_range")


def _run_block(*arguments: Any) -> list[Any]:
    """Run what a ``with`` block held. Its settings do nothing to inference in float32."""
    start = next(place for place, value in enumerate(arguments) if isinstance(value, _Graph))
    return arguments[start].run(arguments[start + 1 :])


def _operator(target: str) -> Callable[..., Any] | None:
    """Return the function that a node names, or None for one that only checks a value."""
    match target.split("."):
        case ["_operator", name] if name in _ON_SIZES:
            return getattr(operator, name)
        case ["torch", "ops", "higher_order", "wrap_with_autocast" | "wrap_with_set_grad_enabled"]:
            return _run_block
        case ["torch", "ops", "aten", name, _] if name.startswith(_CHECKS):
            return None
        case ["torch", "ops", "aten", name, overload] if not _REFUSED.fullmatch(name):
            found = getattr(getattr(torch.ops.aten, name), overload)
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise ValueError(f"it calls {target[:80]!r}, which is never run")


def _value(argument: dict[str, Any], values: dict[str, Any], device: torch.device | None) -> Any:
    if "name" in argument:
        return values[argument["name"]]
    ((kind, content),) = argument.items()
    if kind in _LITERALS:
        return content
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    match kind:
        case "as_none":
            return None
        case "as_device":  # a trace records the device that it ran on
            return device
        case "as_graph":
            return _Graph(content["graph"])
        case "as_name":
            return values[content]
        case "as_float":  # infinity is stored as text
            return float(content)
        case "as_floats":
            return [*map(float, content)]
    if isinstance(content, list):
        return [_value(item, values, device) for item in content]
    return _value(content, values, device)


def _names(argument: Any) -> list[str]:
    """Return the names of the values that an argument refers to."""
    if isinstance(argument, list):
        return [name for item in argument for name in _names(item)]
    if not isinstance(argument, dict):
        return []
    if "as_graph" in argument:
        return []
    name = argument.get("name", argument.get("as_name"))
    return _names([*argument.values()]) if name is None else [name]


class _Graph:
    def __init__(self, graph: dict[str, Any]) -> None:
        self.inputs, self.outputs = _names(graph["inputs"]), _names(graph["outputs"])
        self.steps, needed = [], set(self.outputs)
        for node in reversed(graph["nodes"]):
            if function := _operator(node["target"]):
                spent = set(_names([given["arg"] for given in node["inputs"]])) - needed
                self.steps.append((function, node["inputs"], _names(node["outputs"]), spent))
                needed |= spent
        self.steps.reverse()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        device = next((value.device for value in inputs if torch.is_tensor(value)), None)
        for function, given, outputs, spent in self.steps:
            arguments = [(item, _value(item["arg"], values, device)) for item in given]
            result = function(
                *(value for item, value in arguments if item["kind"] == 1),
                **{item["name"]: value for item, value in arguments if item["kind"] != 1},
            )
            results = result if isinstance(result, list | tuple) else [result]
            values.update(zip(outputs, results, strict=False))
            for name in spent:
                del values[name]
        return [values[name] for name in self.outputs]


def _raw_tensor(data: bytes, meta: dict[str, Any]) -> Tensor:
    sizes, strides = ([item["as_int"] for item in meta[key]] for key in ("sizes", "strides"))
    flat = torch.frombuffer(bytearray(data), dtype=_DTYPES[meta["dtype"]])
    return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _stored_tensors(archive: zipfile.ZipFile) -> dict[str, Tensor]:
    tensors = {}
    for path in map(PurePosixPath, archive.namelist()):
        if path.name in ("model_weights_config.json", "model_constants_config.json"):
            for name, entry in json.loads(archive.read(str(path)))["config"].items():
                if entry["use_pickle"]:
                    raise ValueError("it holds a pickled object, which is never opened")
                data = archive.read(str(path.with_name(entry["path_name"])))
                tensors[name] = _raw_tensor(data, entry["tensor_meta"])
        elif path.suffix == ".pt" and not {"sample_inputs", "serialized_example_inputs.pt"} & {
            *path.parts
        }:  # torch before 2.9 keeps the tensors in files of torch.save
            tensors |= torch.load(io.BytesIO(archive.read(str(path))), "cpu", weights_only=True)
    return tensors


class Program(nn.Module):
    """The network in a ``torch.export`` archive, from one tensor to one tensor."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self._read(archive)
        except (FileNotFoundError, MemoryError, PermissionError):
            raise
        except Exception as error:  # zipfile, json and torch each have their own
            reason = str(error).partition("\n")[0]
            raise ValueError(f"cannot open {path} ({reason}): export the model again") from error

    def _read(self, archive: zipfile.ZipFile) -> None:
        graphs = ("models/model.json", "serialized_exported_program.json")
        (name,) = (name for name in archive.namelist() if name.endswith(graphs))
        module, tensors = json.loads(archive.read(name))["graph_module"], _stored_tensors(archive)
        self.graph = _Graph(module["graph"])
        stored = module["signature"]["input_specs"][:-1]  # the last is the image
        for number, ((kind, entry),) in enumerate(spec.items() for spec in stored):
            self.register_buffer(str(number), tensors[entry[f"{kind}_name"]].detach())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.graph.run([*self._buffers.values(), inputs.contiguous()])[-1]
