"""Taking the device out of an exported program, so that ``.module().to(device)`` works."""

from typing import Any

import torch
from torch.fx import Node

_aten: Any = torch.ops.aten


def _copy_beside(made: Node, anchor: Node, reader: Node) -> None:
    """Hand ``reader`` a copy of the tensor ``made``, on the device of ``anchor``."""
    graph, value = made.graph, made.meta["val"]

    def call(target: Any, result: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        node.meta = {**reader.meta, "val": result}
        return node

    with graph.inserting_before(reader):
        shape = [
            size if isinstance(size, int) else call(_aten.sym_size.int, size, made, axis)
            for axis, size in enumerate(value.shape)
        ]
        empty = call(_aten.new_empty.default, value, anchor, shape, dtype=value.dtype)
        copy = call(_aten.copy_.default, value, empty, made)
    # All readers share the copy, since one of them may write into it.
    made.replace_all_uses_with(copy, lambda user: user is not copy and user not in shape)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def follow_input_device(program: Any) -> None:
    """Rewrite a ``torch.export`` program to compute wherever its first input is.

    Tracing records ``x.device`` as the constant ``cpu``: in a check before every cast, in the
    casts, and in each new tensor such as an ``arange``. Nor does ``to`` move a tensor that is
    neither a parameter nor a buffer.
    """
    graph, signature = program.graph, program.graph_signature
    anchor = next(node for node in graph.nodes if node.name == signature.user_inputs[0])
    stranded = [n for n in graph.nodes if n.name in signature.inputs_to_lifted_tensor_constants]
    for node in list(graph.nodes):
        if node.target is _aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target is _aten.to.device:
            node.target, node.args = _aten.to.dtype, (node.args[0], *node.args[2:])
        elif node.kwargs.get("device") is not None:
            if node.args and _is_tensor(node.args[0]):
                node.update_kwarg("device", None)
            else:
                stranded.append(node)
    for node in stranded:
        if node.users:
            _copy_beside(node, anchor, min(node.users))
    program.graph_module.recompile()
