"""The labelled images on which mmengine's Runner trains a classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.registry import DATASETS

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.engine.data import LabelledImages
from ensemble_plugins.io.labelled import Sample, class_names, hold_out
from ensemble_plugins.io.splits import read_parts

TEST_SHARE, VALIDATION_SHARE = 1 / 3, 0.1


def read_splits(
    root: Path, test_share: float, class_folders: str = "top", skipped: list[str] | None = None
) -> dict[str, list[Sample]]:
    """Read the parts that ``root`` has, and cut the missing ones from the training images."""
    if not isinstance(test_share, int | float) or not 0 <= test_share < 1:
        raise ValueError(f"test_share must be at least 0 and below 1, got {test_share!r}")
    parts = read_parts(root, class_folders, skipped)
    everything = [sample for samples in parts.values() for sample in samples]
    training = parts["train"]
    test = parts.get("test") or parts.pop("val", None)
    if test is None:
        training, test = hold_out(training, test_share)
    train, val = (
        (training, parts["val"]) if "val" in parts else hold_out(training, VALIDATION_SHARE)
    )
    return {"trainval": training, "train": train, "val": val, "test": test, "all": everything}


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
        splits = read_splits(Path(data_root), test_share, class_folders, skipped)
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
            raise ValueError(
                f"{data_root} has too few images: it needs two classes, and two images in one"
            )
        super().__init__(splits[split], classes, **image_options)
        self.skipped = skipped
