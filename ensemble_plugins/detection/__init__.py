"""Grid loss for mmdet. Importing this registers its heads, data sets and metrics."""

from ensemble_plugins.detection import mmcv_ops

mmcv_ops.provide()  # before anything imports mmcv.ops

from ensemble_plugins.detection import layout, loaders  # noqa: E402, F401
from ensemble_plugins.detection.acf import ACFDetector  # noqa: E402
from ensemble_plugins.detection.backbone import TimmBackbone  # noqa: E402
from ensemble_plugins.detection.coco import CocoFolderDataset, CocoFolderMetric  # noqa: E402
from ensemble_plugins.detection.erasing import RandomObjectErasing  # noqa: E402
from ensemble_plugins.detection.fddb import FDDBDataset, FDDBMetric  # noqa: E402
from ensemble_plugins.detection.heads import (  # noqa: E402
    GridATSSHead,
    GridFCOSHead,
    GridRetinaHead,
    GridRTMDetHead,
)
from ensemble_plugins.detection.occlusion import OcclusionTestLoop  # noqa: E402
from ensemble_plugins.detection.widerface import WIDERFaceMetric, WIDERFaceTextDataset  # noqa: E402

__all__ = [
    "ACFDetector",
    "CocoFolderDataset",
    "CocoFolderMetric",
    "FDDBDataset",
    "FDDBMetric",
    "GridATSSHead",
    "GridFCOSHead",
    "GridRTMDetHead",
    "GridRetinaHead",
    "OcclusionTestLoop",
    "RandomObjectErasing",
    "TimmBackbone",
    "WIDERFaceMetric",
    "WIDERFaceTextDataset",
]
