import ensemble_plugins.detection  # noqa: F401 - on mmcv-lite, mmdet imports only after it
