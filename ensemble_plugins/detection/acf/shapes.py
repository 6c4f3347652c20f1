"""Faces as rows of centre x, centre y, half-width, half-height and clockwise roll in radians."""

import math

import numpy as np
import torch
from torch import Tensor

ASPECT = 2 / 3
"""A face's usual width over its height."""


def from_ellipses(ellipses: Tensor) -> Tensor:
    """Convert from FDDB's major radius, minor radius, angle, centre x and centre y."""
    major, minor, angle, x, y = ellipses.unbind(1)
    return torch.stack([x, y, minor, major, angle % math.pi - math.pi / 2], 1)


def to_ellipses(faces: Tensor) -> Tensor:
    x, y, half_width, half_height, roll = faces.unbind(1)
    return torch.stack([half_height, half_width, roll + math.pi / 2, x, y], 1)


def from_boxes(boxes: Tensor) -> Tensor:
    low, high = boxes[:, :2], boxes[:, 2:]
    return torch.cat([(low + high) / 2, (high - low) / 2, torch.zeros_like(low[:, :1])], 1)


def to_boxes(faces: Tensor) -> Tensor:
    """Return the tightest ``(x1, y1, x2, y2)`` around each face's ellipse."""
    radii, roll = faces[:, 2:4], faces[:, 4:]
    half = torch.hypot(radii * roll.cos(), radii.flip(1) * roll.sin())
    return torch.cat([faces[:, :2] - half, faces[:, :2] + half], 1)


def overlaps(first: Tensor, second: Tensor, *, over_smaller: bool = False) -> Tensor:
    """Return the intersection of each pair of boxes, over their union or the smaller area."""
    low = torch.maximum(first[:, None, :2], second[:, :2])
    shared = (torch.minimum(first[:, None, 2:], second[:, 2:]) - low).clamp(min=0).prod(2)
    one, other = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    whole = torch.minimum(one[:, None], other) if over_smaller else one[:, None] + other - shared
    return shared / whole.clamp(min=1e-6)


def suppress(boxes: Tensor, threshold: float, most: int) -> list[int]:
    """Run greedy NMS over the smaller area, on boxes sorted best first. Return those kept.

    Unlike NMS over the union, this removes a small box inside a large one.
    """
    left, top, right, bottom = boxes.cpu().numpy().T
    areas = (right - left) * (bottom - top)
    alive, kept = np.ones(len(boxes), bool), list[int]()
    while alive.any() and len(kept) < most:
        best = int(alive.argmax())
        kept.append(best)
        width = np.minimum(right, right[best]) - np.maximum(left, left[best])
        height = np.minimum(bottom, bottom[best]) - np.maximum(top, top[best])
        alive &= width.clip(0) * height.clip(0) <= threshold * np.minimum(areas, areas[best])
        alive[best] = False
    return kept
