"""The labelled images on which mmengine's Runner trains a classifier."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.registry import DATASETS

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.engine.data.images import LabelledImages
from ensemble_plugins.engine.data.splits import TooFewImagesError
from ensemble_plugins.io.labels.samples import class_names, hold_out
from ensemble_plugins.io.labels.splits import complete_splits, read_parts

TEST_SHARE, VALIDATION_SHARE = 1 / 3, 0.1


@DATASETS.register_module()
class ClassFolders(LabelledImages):
    """A folder per class, or a list of paths and labels. docs/formats.md gives the layouts."""

    def __init__(
        self,
        data_root: str,
        split: str,
        classes: Sequence[str] | None = None,
        test_share: float = TEST_SHARE,
        class_folders: str = "top",
        **image_options: Any,
    ) -> None:
        skipped: list[str] = []
        if not isinstance(test_share, int | float) or not 0 <= test_share < 1:
            raise ValueError(f"test_share must be at least 0 and below 1, got {test_share!r}")
        cuts = (partial(hold_out, share=share) for share in (test_share, VALIDATION_SHARE))
        splits = complete_splits(read_parts(Path(data_root), class_folders, skipped), *cuts)
        check_choice("split", split, splits)
        classes = classes or class_names(splits["all" if split == "all" else "trainval"])
        if len(classes) < 2:
            raise ValueError(
                f"{data_root} has too few images: it needs two classes, and has only "
                f"{classes[0]!r}. If a file lists the labels, give that file as --data"
            )
        if split == "test" and not splits[split] and not test_share:
            raise ValueError(f"test_share=0 leaves {data_root} no test images: raise it")
        if not splits[split]:
            raise TooFewImagesError(
                f"{data_root} has too few images: it needs two classes, and two images in one"
            )
        super().__init__(splits[split], classes, **image_options)
        self.skipped = skipped
