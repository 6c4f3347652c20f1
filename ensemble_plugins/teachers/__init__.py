"""Frozen networks that a student learns from. Needs torch and timm, but no mmengine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

READERS: list[Callable[[Path, str | None], Any]] = []
"""Each makes a teacher of a file or folder that a command wrote, given a state dict's model."""
