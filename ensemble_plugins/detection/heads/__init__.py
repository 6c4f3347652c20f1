"""mmdet's dense heads with grid loss."""

from ensemble_plugins.detection.heads.dense import (
    STOCK_HEADS,
    GridATSSHead,
    GridFCOSHead,
    GridHead,
    GridRetinaHead,
    GridRTMDetHead,
)

__all__ = [
    "STOCK_HEADS",
    "GridATSSHead",
    "GridFCOSHead",
    "GridHead",
    "GridRTMDetHead",
    "GridRetinaHead",
]
