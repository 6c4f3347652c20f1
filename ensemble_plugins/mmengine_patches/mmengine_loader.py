"""A second try for the checkpoints of mmengine's Runner, which mmengine cannot open.

They hold a pickled log history, which torch 2.6 and later refuse.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from mmengine.runner import CheckpointLoader

from ensemble_plugins.io.weights import read_weights

Loader = Callable[[str, Any], Any]


def local_loader() -> Loader:
    """Return what mmengine now opens a local file with: its own function, or the user's."""
    return CheckpointLoader._get_checkpoint_loader("")


def load_with_second_try(first: Loader, filename: str, map_location: Any = None) -> Any:
    """Return what ``first`` does. Where torch refuses the file, read it without running code."""
    try:
        return first(filename, map_location)
    except UnpicklingError:
        with suppress(ValueError):
            return read_weights(Path(filename).expanduser(), map_location)
        raise


@contextmanager
def opening_runner_checkpoints() -> Iterator[None]:
    """Give every local file the second try, until the block ends."""
    first = local_loader()
    loader = update_wrapper(partial(load_with_second_try, first), first)
    CheckpointLoader.register_scheme("", loader, force=True)
    try:
        yield
    finally:
        if local_loader() is loader:
            CheckpointLoader.register_scheme("", first, force=True)
