"""The ``ensemble-plugins`` command."""

from ensemble_plugins.cli.main import main

__all__ = ["main"]
