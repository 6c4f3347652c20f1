"""Members, teachers, tiles and grid loss for mmdet. Importing this registers them."""

# ruff: noqa: E402
from ensemble_plugins.detection.host import mmcv_ops
from ensemble_plugins.mmengine_patches import find_loader

find_loader.provide()
mmcv_ops.provide()  # before anything imports mmcv.ops

from ensemble_plugins.detection.acf import ACFDetector
from ensemble_plugins.detection.backbone import TimmBackbone
from ensemble_plugins.detection.data import aflw  # noqa: F401
from ensemble_plugins.detection.data.erasing import BatchOccluders, RandomObjectErasing
from ensemble_plugins.detection.data.fddb import FDDBDataset
from ensemble_plugins.detection.data.folder import CocoFolderDataset
from ensemble_plugins.detection.data.widerface import WIDERFaceTextDataset
from ensemble_plugins.detection.data.windows import ObjectWindow
from ensemble_plugins.detection.evaluation.metrics import (
    CocoFolderMetric,
    FDDBMetric,
    WIDERFaceMetric,
)
from ensemble_plugins.detection.evaluation.occlusion import OcclusionTestLoop
from ensemble_plugins.detection.heads import (
    GridATSSHead,
    GridDetector,
    GridFCOSHead,
    GridGFLHead,
    GridRetinaHead,
    GridRTMDetHead,
)
from ensemble_plugins.detection.host import channels_last, compiled_ops, loaders, ssd  # noqa: F401
from ensemble_plugins.detection.muon import ConvMuon
from ensemble_plugins.detection.teaching.detector import TaughtDetector
from ensemble_plugins.detection.teaching.unlabelled import AddUnlabelled
from ensemble_plugins.detection.tiled import TiledDetector

__all__ = [
    "ACFDetector",
    "AddUnlabelled",
    "BatchOccluders",
    "CocoFolderDataset",
    "CocoFolderMetric",
    "ConvMuon",
    "FDDBDataset",
    "FDDBMetric",
    "GridATSSHead",
    "GridDetector",
    "GridFCOSHead",
    "GridGFLHead",
    "GridRTMDetHead",
    "GridRetinaHead",
    "ObjectWindow",
    "OcclusionTestLoop",
    "RandomObjectErasing",
    "TaughtDetector",
    "TiledDetector",
    "TimmBackbone",
    "WIDERFaceMetric",
    "WIDERFaceTextDataset",
]
