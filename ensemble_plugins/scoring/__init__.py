"""The official face-detection protocols, for any detector's output. No host is needed."""

from ensemble_plugins.scoring.fddb import score_fddb
from ensemble_plugins.scoring.pascal import score_boxes
from ensemble_plugins.scoring.widerface import score_widerface

__all__ = ["score_boxes", "score_fddb", "score_widerface"]
