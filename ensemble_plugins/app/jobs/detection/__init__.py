"""The job with which the commands train a detector."""

import ensemble_plugins.detection  # noqa: F401 - on mmcv-lite, mmdet imports only after it
