"""The families of timm models that the variable WHOLE_ZOO asks for: 1 for all, or their names."""

import os

import timm
import torch
from timm.models import list_modules

_ASKED = os.environ.get("WHOLE_ZOO", "")
FAMILIES = [name for name in list_modules() if _ASKED == "1" or name in _ASKED.split(",")]
FAMILIES = [name for name in FAMILIES if name != "registry"]  # which holds our own ensemble_*


def smallest(family):
    def size(name):
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    return min(timm.list_models(module=family), key=size)
