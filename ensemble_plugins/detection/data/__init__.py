"""Data sets, and what is done to their images."""

from ensemble_plugins.detection.data.checks import check_placed, require_boxes
from ensemble_plugins.detection.data.coco_files import NamedCocoDataset, NamedCocoMetric, tidy
from ensemble_plugins.detection.data.dataset import as_float32, naming_shape, with_image
from ensemble_plugins.detection.data.records import Record, boxes_of, records_of, wanted_of

__all__ = [
    "NamedCocoDataset",
    "NamedCocoMetric",
    "Record",
    "as_float32",
    "boxes_of",
    "check_placed",
    "naming_shape",
    "records_of",
    "require_boxes",
    "tidy",
    "wanted_of",
    "with_image",
]
