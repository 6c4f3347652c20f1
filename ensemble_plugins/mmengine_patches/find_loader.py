"""``pkgutil.find_loader`` for mmengine, which calls it for every Runner. Python 3.14 removed it."""

from importlib.util import find_spec
from types import SimpleNamespace

from mmengine.utils.dl_utils import misc


def provide() -> None:
    """Give the one module that calls it an equal function. ``pkgutil`` itself stays as it is."""
    misc.pkgutil = SimpleNamespace(
        find_loader=lambda name: getattr(find_spec(name), "loader", None)
    )
