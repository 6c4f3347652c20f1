"""Telling a fault in a config from one in the code."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def config_errors() -> Iterator[None]:
    """Report a component that refuses its settings as a fault of the config."""
    try:
        yield
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        reason = str(error).strip("'\"").partition(". Please check")[0]
        raise ValueError(
            f"cannot build the config: {reason}. Check it and --cfg-options"
        ) from error
