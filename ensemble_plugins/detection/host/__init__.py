"""What mmcv and mmengine need in order to run on current torch."""

from ensemble_plugins.detection.host.mmcv_ops import are_compiled

__all__ = ["are_compiled"]
