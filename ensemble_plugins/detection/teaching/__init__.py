"""Knowledge distillation for detectors, from frozen backbones and from trained detectors."""

from ensemble_plugins.detection.teaching.config import (
    TRACE_KEYS,
    TRAINING_ONLY,
    WHOLE_SIZE,
    is_taught,
    kind_of,
    student_of,
    taught,
)
from ensemble_plugins.detection.teaching.maps import detector_teacher

__all__ = [
    "TRACE_KEYS",
    "TRAINING_ONLY",
    "WHOLE_SIZE",
    "detector_teacher",
    "is_taught",
    "kind_of",
    "student_of",
    "taught",
]
