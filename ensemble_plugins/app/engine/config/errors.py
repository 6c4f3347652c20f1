"""Telling a fault in a config from one in the code."""

from collections.abc import Iterator
from contextlib import contextmanager

from ensemble_plugins.io.shortage import is_out_of_memory


def refuse_if_out_of_memory(error: Exception) -> None:
    """Raise an OSError, which no search passes over: the other ranks may have had enough."""
    if is_out_of_memory(error):
        raise OSError(
            "the device is out of memory: lower train_dataloader.batch_size, "
            "test_dataloader.batch_size or the size of the images"
        ) from error


@contextmanager
def config_errors() -> Iterator[None]:
    """Report a component that refuses its settings as a fault of the config."""
    try:
        yield
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        refuse_if_out_of_memory(error)
        reason = str(error).strip("'\"").partition(". Please check")[0]
        raise ValueError(
            f"cannot build the config: {reason}. Check it and --cfg-options"
        ) from error
