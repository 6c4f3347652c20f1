"""The face detector on aggregate channel features. Importing this registers its components."""

from ensemble_plugins.detection.acf import inspection, metric, mining, refiner  # noqa: F401
from ensemble_plugins.detection.acf.channels import CHANNELS
from ensemble_plugins.detection.acf.detector import ACFDetector

__all__ = ["CHANNELS", "ACFDetector"]
