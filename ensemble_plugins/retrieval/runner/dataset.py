"""The data set on which mmengine's Runner trains an embedding."""

import warnings
from pathlib import Path
from typing import Any

from mmengine.registry import DATASETS

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.engine.data.images import LabelledImages
from ensemble_plugins.engine.data.splits import TooFewImagesError
from ensemble_plugins.io.images import require_images
from ensemble_plugins.io.labels.samples import Sample, class_names
from ensemble_plugins.io.labels.splits import complete_splits, read_parts
from ensemble_plugins.retrieval.runner.public_sets import LAYOUTS, read_layout, split_classes

_TRAINING_SHARE = 0.8


def _cut_validation(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    most = 1 - 2 / max(4, len(class_names(samples)))  # a search needs two classes
    return split_classes(samples, min(_TRAINING_SHARE, most))


@DATASETS.register_module()
class RetrievalImages(LabelledImages):
    """One split of a data set. docs/formats.md gives the layouts, and how each is divided."""

    def __init__(
        self,
        data_root: str,
        split: str,
        layout: str = "folders",
        class_folders: str = "top",
        **image_options: Any,
    ) -> None:
        skipped: list[str] = []
        check_choice("layout", layout, LAYOUTS)
        if layout == "folders":
            parts = read_parts(Path(data_root), class_folders, skipped)
        else:
            parts = dict(zip(("train", "test"), read_layout(layout, Path(data_root)), strict=True))
        splits = complete_splits(parts, lambda rest: split_classes(rest, 0.5), _cut_validation)
        check_choice("split", split, splits)
        samples = splits[split]
        require_images((sample.path for sample in samples), Path(data_root))
        classes = class_names(samples)
        if len(classes) < 2 or len(classes) == len(samples):
            raise TooFewImagesError(
                f"the {split} split of {data_root} has {len(classes)} classes in {len(samples)} "
                "images, and needs two classes and two images of one: add more. Unless the data "
                "has splits, half of the classes test, and a fifth of the rest validate"
            )
        super().__init__(samples, classes, **image_options)
        self.skipped = skipped
        seen = set(classes).intersection(class_names(splits["trainval"]))
        if split == "test" and seen:
            warnings.warn(
                f"{len(seen):,} of the {len(classes):,} test classes of {data_root} also train, "
                "so the scores are for new photos of known classes. For unseen classes, give "
                "only the training split as --data",
                stacklevel=1,
            )
