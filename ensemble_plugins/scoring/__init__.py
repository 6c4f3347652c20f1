"""The official face-detection protocols, for any detector's output. No host is needed."""

from ensemble_plugins.scoring.fddb import score_fddb
from ensemble_plugins.scoring.widerface import score_widerface

__all__ = ["score_fddb", "score_widerface"]
