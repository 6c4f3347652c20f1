"""mmdet's dense heads with grid loss."""

from ensemble_plugins.detection.heads.dense import (
    STOCK_HEADS,
    GridATSSHead,
    GridFCOSHead,
    GridGFLHead,
    GridHead,
    GridRetinaHead,
    GridRTMDetHead,
)
from ensemble_plugins.detection.heads.parts import GridDetector

__all__ = [
    "STOCK_HEADS",
    "GridATSSHead",
    "GridDetector",
    "GridFCOSHead",
    "GridGFLHead",
    "GridHead",
    "GridRTMDetHead",
    "GridRetinaHead",
]
