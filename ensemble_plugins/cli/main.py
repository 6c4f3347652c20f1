"""Parsing the arguments, and turning an error into one message and an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence

from ensemble_plugins.cli import commands
from ensemble_plugins.cli.doctor import import_advice
from ensemble_plugins.cli.parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    debug = os.environ.get("ENSEMBLE_PLUGINS_DEBUG")
    try:
        with warnings.catch_warnings():
            if not debug and args.command != "run":
                warnings.simplefilter("ignore")
                warnings.filterwarnings("default", module="ensemble_plugins", category=UserWarning)
            return getattr(commands, args.command)(args) or 0
    except KeyboardInterrupt:
        print("\nensemble-plugins: interrupted", file=sys.stderr)
        return 130
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        if debug:
            raise
        cause: BaseException | None = error
        message = None
        while cause and not message:  # mmengine wraps a failed import twice
            message = import_advice(cause) if isinstance(cause, ImportError) else None
            cause = cause.__cause__ or cause.__context__
        # A data-loader worker's error arrives with its traceback in the text.
        message = message or str(error).rpartition(f"\n{type(error).__name__}: ")[2].strip()
        print(f"ensemble-plugins: error: {message}", file=sys.stderr)
        return 1
