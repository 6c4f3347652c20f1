"""Parsing the arguments, and turning an error into one message and an exit status."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ensemble_plugins.cli import commands
from ensemble_plugins.cli.doctor import import_advice
from ensemble_plugins.cli.parser import build_parser
from ensemble_plugins.io.shortage import is_out_of_memory

_EXPLAINED = ImportError, NotImplementedError, OSError, ValueError
_NO_MEMORY = "the device is out of memory: use smaller images, a smaller batch or a smaller model"


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show this package's warnings alone, each once and in one line."""
    shown = set()

    def once(message: Any, *args: Any, **kwargs: Any) -> str:
        is_new = str(message) not in shown and os.environ.get("RANK", "0") == "0"
        shown.add(str(message))
        return f"ensemble-plugins: warning: {message}\n" if is_new else ""

    before = warnings.formatwarning, logging.raiseExceptions
    # On a full disk, logging would print a traceback for each line that it cannot write.
    warnings.formatwarning, logging.raiseExceptions = once, False
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("default", module="ensemble_plugins", category=UserWarning)
            yield
    finally:
        warnings.formatwarning, logging.raiseExceptions = before


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    debug = os.environ.get("ENSEMBLE_PLUGINS_DEBUG")
    try:
        with nullcontext() if debug or args.command == "run" else _plain_warnings():
            return getattr(commands, args.command)(args) or 0
    except KeyboardInterrupt:
        print("\nensemble-plugins: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if debug or not (isinstance(error, _EXPLAINED) or is_out_of_memory(error)):
            raise
        cause: BaseException | None = error
        message = None if isinstance(error, _EXPLAINED) else _NO_MEMORY
        while cause and not message:  # mmengine wraps a failed import twice
            message = import_advice(cause) if isinstance(cause, ImportError) else None
            cause = cause.__cause__ or cause.__context__
        # A data-loader worker's error arrives with its traceback in the text.
        message = message or str(error).rpartition(f"\n{type(error).__name__}: ")[2].strip()
        print(f"ensemble-plugins: error: {message}", file=sys.stderr)
        return 1
