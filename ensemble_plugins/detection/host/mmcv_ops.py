"""A stand-in for mmcv's compiled ops, so that mmdet runs on mmcv-lite.

mmdet imports ``mmcv._ext`` whether or not a model uses it, mmcv has no hook for another
implementation, and mmcv 2.1 does not compile against current torch. The few ops that common
detectors call exist in torchvision. Where compiled mmcv is installed, nothing here is used.

An export carries a copy of this file: import only the hosts here.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torchvision
from torch import Tensor

_NAME = "mmcv._ext"


def _focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, **settings: float) -> Tensor:
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits.float(), targets.float(), **settings)
    return loss * weight[labels, None] if weight.numel() else loss


def _widened(values: Tensor) -> Tensor:
    """torchvision's RoIAlign has no bfloat16 kernel."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _roi_align(
    features: Tensor,
    rois: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    if pool_mode != 1:
        raise _needs_compiled_mmcv("roi_align with pool_mode='max'")
    features, size = _widened(features), (aligned_height, aligned_width)
    rois = rois.to(features.dtype)
    return torchvision.ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned)


def _deformed(settings: dict[str, Any], *tensors: Tensor) -> Tensor:
    """Take the maps, offsets and kernel, and for the modulated form a mask and perhaps a bias."""
    maps, offsets, kernel, *more = map(_widened, tensors)
    mask, bias = [*more, None, None][:2]
    names = ("stride_", "pad_", "dilation_") if mask is not None else ("d", "pad", "dilation")
    axes = "hw" if mask is not None else "HW"
    steps = [tuple(settings[name + axis] for axis in axes) for name in names]
    # DyHead gives a level the offsets of a finer one, of which mmcv reads only the first values.
    sides = zip(maps.shape[2:], kernel.shape[2:], *steps, strict=True)
    size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides]

    def first(values: Tensor) -> Tensor:
        shape = values.shape[1], *size
        return values.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)

    mask = None if mask is None else first(mask)
    return torchvision.ops.deform_conv2d(maps, first(offsets), kernel, bias, *steps, mask=mask)


def _write_gradients(
    outs: Sequence[Tensor | None], op: Callable[..., Tensor], inputs: Sequence[Tensor], of: Tensor
) -> None:
    """Write the gradient for each of the op's ``inputs``, given the one ``of`` its result."""
    leaves = [each.detach() for each in inputs]
    pairs = zip(leaves, outs, strict=False)
    wanted = {leaf.requires_grad_(): out for leaf, out in pairs if out is not None}
    with torch.enable_grad():
        result = op(*leaves)
    gradients = torch.autograd.grad(result, [*wanted], of.to(result.dtype))
    for out, gradient in zip(wanted.values(), gradients, strict=True):
        out.copy_(gradient)


def _needs_compiled_mmcv(op: str) -> NotImplementedError:
    return NotImplementedError(
        f"the op {op} needs compiled mmcv: uninstall mmcv-lite and build mmcv 2.1.0, "
        "or choose a model that does not use it"
    )


class StandIn(ModuleType):
    """The functions of ``mmcv._ext``, which write their result into an argument."""

    def nms(self, boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
        return torchvision.ops.nms(boxes.float(), scores.float(), iou_threshold)

    def softnms(
        self,
        boxes: Tensor,
        scores: Tensor,
        out: Tensor,
        iou_threshold: float,
        sigma: float,
        min_score: float,
        method: int,
        offset: int,
    ) -> Tensor:
        """By ``method``, an overlapping box is dropped (0), or fades linearly (1) or by Gauss."""
        wide = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1).float()
        left, scores, kept = torch.arange(len(boxes)), scores.float(), list[int]()
        while len(left):
            best = int(left[place := scores.argmax()])
            out[len(kept), :4], out[len(kept), 4] = boxes[best], scores[place]
            kept.append(best)
            overlap = torchvision.ops.box_iou(wide[best, None], wide[left])[0].nan_to_num()
            decay = torch.where(overlap < iou_threshold, 1, (1 - overlap) * method)
            scores = scores * (torch.exp(-(overlap**2) / sigma) if method == 2 else decay)
            stays = (scores >= min_score) & (left != best)
            left, scores = left[stays], scores[stays]
        return torch.tensor(kept, dtype=torch.long)

    def ms_deform_attn_forward(
        self, value: Tensor, shapes: Tensor, starts: Tensor, *sampling: Tensor, im2col_step: int
    ) -> Tensor:
        """mmcv has a plain form of deformable attention, which it takes only on a CPU."""
        from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

        return multi_scale_deformable_attn_pytorch(value, shapes, *sampling)

    def ms_deform_attn_backward(
        self, value: Tensor, shapes: Tensor, starts: Tensor, *others: Tensor, im2col_step: int
    ) -> None:
        places, weights, gradient, *outs = others

        def op(value: Tensor, *sampling: Tensor) -> Tensor:
            return self.ms_deform_attn_forward(value, shapes, starts, *sampling, im2col_step=1)

        _write_gradients(outs, op, (value, places, weights), gradient)

    def deform_conv_forward(self, *tensors: Tensor, **settings: int) -> None:
        maps, kernel, offsets, out, *_ = tensors
        out.copy_(_deformed(settings, maps, offsets, kernel))

    def deform_conv_backward_input(self, *tensors: Tensor, **settings: int) -> None:
        maps, offsets, gradient, of_maps, of_offsets, kernel, _ = tensors
        op = partial(_deformed, settings)
        _write_gradients((of_maps, of_offsets, None), op, (maps, offsets, kernel), gradient)

    def deform_conv_backward_parameters(self, *tensors: Tensor, **settings: int) -> None:
        maps, offsets, gradient, out, *_ = tensors
        inputs = maps, offsets, torch.zeros_like(out)  # the op is linear in its kernel
        _write_gradients((None, None, out), partial(_deformed, settings), inputs, gradient)

    def modulated_deform_conv_forward(self, *tensors: Tensor, **settings: int) -> None:
        maps, kernel, bias, _, offsets, mask, out, _ = tensors
        out.copy_(_deformed(settings, maps, offsets, kernel, mask, *[bias] * settings["with_bias"]))

    def modulated_deform_conv_backward(self, *tensors: Tensor, **settings: int) -> None:
        maps, kernel, bias, _, offsets, mask, _, *outs, gradient = tensors
        inputs = maps, offsets, kernel, mask, *[bias] * settings["with_bias"]
        ordered = [outs[place] for place in (0, 3, 1, 4, 2)]
        _write_gradients(ordered, partial(_deformed, settings), inputs, gradient)

    def sigmoid_focal_loss_forward(
        self, logits: Tensor, labels: Tensor, weight: Tensor, out: Tensor, **settings: float
    ) -> None:
        out.copy_(_focal_loss(logits, labels, weight, **settings))

    def sigmoid_focal_loss_backward(
        self, logits: Tensor, labels: Tensor, weight: Tensor, out: Tensor, **settings: float
    ) -> None:
        def op(logits: Tensor) -> Tensor:
            return _focal_loss(logits, labels, weight, **settings)

        _write_gradients([out], op, [logits], torch.ones_like(out))

    def roi_align_forward(
        self, features: Tensor, rois: Tensor, out: Tensor, *argmax: Tensor, **settings: Any
    ) -> None:
        out.copy_(_roi_align(features, rois, **settings))

    def roi_align_backward(
        self, gradient: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, out: Tensor, **settings: Any
    ) -> None:
        features = _widened(torch.zeros_like(out))  # the op is linear, so any give the same result
        _write_gradients([out], partial(_roi_align, rois=rois, **settings), [features], gradient)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)

        def unavailable(*args: object, **kwargs: object) -> None:
            raise _needs_compiled_mmcv(name)

        return unavailable


def are_compiled() -> bool:
    """Whether mmcv has its own ops, once :func:`provide` has run."""
    return type(sys.modules.get(_NAME)).__name__ != StandIn.__name__  # or an export's copy


def provide() -> None:
    """Install the stand-in, unless mmcv has compiled ops."""
    if _NAME not in sys.modules and find_spec(_NAME) is None:
        module = sys.modules[_NAME] = StandIn(_NAME)
        module.__spec__ = ModuleSpec(_NAME, loader=None)
