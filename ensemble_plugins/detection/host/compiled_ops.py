"""Feeding mmcv's compiled ops, which have no bfloat16 kernels and ignore a tensor's strides."""

from typing import Any

import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.losses import FocalLoss
from mmdet.models.roi_heads import BaseRoIExtractor
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def is_mmcv_op(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("mmcv.ops.") for kind in type(module).__mro__)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.bfloat16 else values


def _prepare_inputs(module: nn.Module, inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda values: _widened(values).contiguous(), inputs)


def _widen_outputs(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return tree_map_only(Tensor, _widened, outputs)


def guard_compiled_ops(model: nn.Module) -> None:
    """Have ``model`` give RoIAlign, focal loss and NMS tensors that they can read."""
    for module in model.modules():
        # An extractor gathers RoIAlign's results in a tensor of its own input's type.
        if is_mmcv_op(module) or isinstance(module, FocalLoss | BaseRoIExtractor):
            module.register_forward_pre_hook(_prepare_inputs)
        elif isinstance(module, BaseDenseHead):  # whose proposals go through NMS in training
            module.register_forward_hook(_widen_outputs)


@HOOKS.register_module()
class CompiledOpsHook(Hook):
    """Lets a detector train in bfloat16 on compiled mmcv. It changes that detector alone."""

    def before_run(self, runner: Runner) -> None:
        guard_compiled_ops(runner.model)
