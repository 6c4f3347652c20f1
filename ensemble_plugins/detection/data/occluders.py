"""Covering a share of each object with a patch of another photograph."""

import cv2
import numpy as np

from ensemble_plugins.core.partition import covered_spans
from ensemble_plugins.scoring.boxes import shared_areas

PLACEMENTS = ("inside", "side")
_PLACES_TRIED = 32


def part_slices(
    box: np.ndarray, share: float, placement: str, draws: np.ndarray
) -> tuple[slice, slice]:
    """Return the rows and columns of a rectangle with ``share`` of the box's area.

    Three uniform draws set it. ``"inside"`` has any shape and place within the box, and ``"side"``
    is a strip along one edge.
    """
    shape, *place = draws.round() if placement == "side" else draws
    corners = box[:2] + np.array(covered_spans(share, shape, place)).T * (box[2:] - box[:2])
    (left, top), (right, bottom) = corners.round().astype(int).clip(min=0)
    return slice(top, bottom), slice(left, right)


def part_of(
    image: np.ndarray, box: np.ndarray, share: float, placement: str, draws: np.ndarray
) -> np.ndarray:
    """Return a view of the rectangle that :func:`part_slices` gives."""
    return image[part_slices(box, share, placement, draws)]


def emptiest_place(
    bounds: np.ndarray, size: np.ndarray, objects: np.ndarray, random: np.random.Generator
) -> tuple[slice, slice]:
    """Find room for ``size`` in ``bounds``, both (width, height), with little of any object."""
    starts = (random.random((_PLACES_TRIED, 2)) * (bounds - size + 1)).astype(int)
    places = np.hstack([starts, starts + size])
    left, top, right, bottom = places[shared_areas(places, objects).sum(1).argmin()]
    return slice(top, bottom), slice(left, right)


def _patch(
    donor: np.ndarray, objects: np.ndarray, size: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Cut a patch of ``size`` (width, height) that shows as little of any object as it can."""
    bounds = np.array(donor.shape[1::-1])
    cut = (size * min(1, *(bounds / 2 / size))).astype(int).clip(min=1)
    return cv2.resize(donor[emptiest_place(bounds, cut, objects, random)], size.tolist())


def cover(
    image: np.ndarray,
    boxes: np.ndarray,
    donor: np.ndarray,
    donor_boxes: np.ndarray,
    share: float,
    placement: str,
    random: np.random.Generator,
) -> np.ndarray:
    """Return ``image`` with ``share`` of each box covered by the background of ``donor``.

    The same ``random`` state picks the same places for any share, so the occluders grow in place.
    """
    image = image.copy()
    for box, draws in zip(boxes, random.random((len(boxes), 3)), strict=True):
        covered = part_of(image, box, share, placement, draws)
        if covered.size:
            covered[:] = _patch(donor, donor_boxes, np.array(covered.shape[1::-1]), random)
    return image
