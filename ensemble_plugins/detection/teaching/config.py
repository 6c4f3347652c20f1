"""The two ways to write a ``TaughtDetector``'s config, and the student inside it."""

from collections.abc import Mapping
from typing import Any

TRAINING_ONLY = ("projections.", "members.")
"""The prefixes of the only weights that a ``TaughtDetector`` has beyond its student's."""
TRACE_KEYS = ("img_path", "ori_shape", "homography_matrix", "instances")
"""The ``meta_keys`` that say which part of which image a training sample shows."""
WHOLE_SIZE = 320
_SETTINGS = ("teacher_weight", "taught_share", "whole_size", "fade", "trial_steps")
_MEMBERS = ("members", "member_weight")
_OWN_KEYS = ("type", "student", "teachers", *_SETTINGS, *_MEMBERS)


def kind_of(node: Mapping[str, Any]) -> str:
    """Return a component's ``type``, without mmdet's scope."""
    return str(node.get("type")).removeprefix("mmdet.")


def is_taught(model: Mapping[str, Any]) -> bool:
    return kind_of(model) == "TaughtDetector"


def student_of(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the detector that is deployed."""
    if not is_taught(model):
        return {key: model[key] for key in model if key not in _MEMBERS}
    return {**{key: model[key] for key in model if key not in _OWN_KEYS}, **model["student"]}


def taught(model: Mapping[str, Any], teachers: list[str]) -> dict[str, Any]:
    """Return the model with these teachers, and with its parts where a stock config has them."""
    student = student_of(model)
    own = {key: model[key] for key in _OWN_KEYS if key in model}
    own |= {"type": "TaughtDetector", "student": {"type": student["type"]}, "teachers": teachers}
    return student | own
