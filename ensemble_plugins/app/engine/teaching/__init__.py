"""The config keys ``teachers``, ``teaching`` and ``unlabelled``, for labelled images."""
