"""The labelled images on which mmengine's Runner trains a classifier."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.data.images import LabelledImages
from ensemble_plugins.app.engine.data.listing import listing_of
from ensemble_plugins.app.engine.data.splits import TooFewImagesError
from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.io.labels import cutting
from ensemble_plugins.io.labels.samples import class_names
from ensemble_plugins.io.labels.tables import Columns

TEST_SHARE, VALIDATION_SHARE = 1 / 3, 0.1


@DATASETS.register_module()
class ClassFolders(LabelledImages):
    """A folder per class, or a table of paths and labels. docs/formats.md explains the keywords.

    ``unlabelled`` has the images of the table's rows with no label.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        classes: Sequence[str] | None = None,
        test_share: float = TEST_SHARE,
        class_folders: str | None = None,
        columns: str | Columns | None = None,
        images: str | None = None,
        stable_splits: bool = True,
        leave_out: Collection[str] = (),
        multi_label: bool | None = None,
        **image_options: Any,
    ) -> None:
        check_choice("split", split, cutting.SPLITS)
        if multi_label not in (None, True, False):
            raise ValueError(f"multi_label must be True, False or None, got {multi_label!r}")
        if not isinstance(test_share, int | float) or not 0 <= test_share < 1:
            raise ValueError(f"test_share must be at least 0 and below 1, got {test_share!r}")
        table: dict[str, Any] = {"columns": columns, "images": images, "multi_label": multi_label}
        # A name that holds a separator must be known to be one label.
        odd = tuple(name for name in classes or () if not re.fullmatch(r"[\w-]+", name))
        known = {"known": tuple(classes or ())} if odd else {}
        parts = (listing := listing_of(data_root, class_folders, **table, **known)).parts
        has_several = parts["train"][0].labels is not None  # of which a rare one may only test
        every = [sample for part in parts.values() for sample in part]
        classes = classes or class_names(every if has_several or "all" in split else parts["train"])
        if not classes:
            raise ValueError(f"no image of {data_root} has any label: check --columns")
        if len(classes) < 2:
            raise ValueError(
                f"{data_root} has too few images: it needs two classes, and has only "
                f"{classes[0]!r}. If a file lists the labels, give that file as --data"
            )
        cuts = tuple(
            partial(cutting.cut_images, part=part, share=share)
            if stable_splits or has_several
            else partial(cutting.hold_out, share=share)
            for part, share in (("test", test_share), ("val", VALIDATION_SHARE))
        )
        samples = cutting.without(
            listing.split(split, (stable_splits, test_share), cuts), leave_out
        )
        if split == "test" and not samples and not test_share:
            raise ValueError(f"test_share=0 leaves {data_root} no test images: raise it")
        if not samples:
            grouped = any(sample.group for sample in parts["train"])
            raise TooFewImagesError(
                f"{data_root} has too few images for a {split} split: "
                "a class needs several that are not copies of each other"
                + " and are in different groups (--columns group= turns that column off)"
                * grouped
            )
        super().__init__(samples, classes, **image_options)
        self.skipped = listing.skipped
        self.unlabelled = cutting.unlabelled_for(samples, parts, listing.unlabelled)
