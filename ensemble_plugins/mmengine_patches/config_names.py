"""``_base_ = "ensemble_plugins::classification/demo.py"``, as for one of mmdet's configs.

mmengine has a fixed list of the packages that may stand before ``::``, and puts every component
of such a config into that package's scope.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from mmengine import Config

from ensemble_plugins.io.shipped import OUR_SCHEME, find_config


@contextmanager
def knowing_our_configs() -> Iterator[None]:
    stock = Config._get_cfg_path

    def path_and_scope(name: str, filename: str) -> tuple[str, str | None]:
        return (
            (str(find_config(name)), None) if name.startswith(OUR_SCHEME) else stock(name, filename)
        )

    with mock.patch.object(Config, "_get_cfg_path", staticmethod(path_and_scope)):
        yield
