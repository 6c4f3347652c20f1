"""The data set on which mmengine's Runner trains an embedding."""

import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.registry import DATASETS
from torch import Tensor

from ensemble_plugins.app.engine.data.images import LabelledImages
from ensemble_plugins.app.engine.data.listing import listing_of
from ensemble_plugins.app.engine.data.splits import TooFewImagesError
from ensemble_plugins.app.jobs.retrieval.public_sets import LAYOUTS, read_layout, split_classes
from ensemble_plugins.app.jobs.retrieval.views import view_of, with_views
from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.io.copies import copy_groups
from ensemble_plugins.io.images import require_images, with_examples
from ensemble_plugins.io.labels import cutting
from ensemble_plugins.io.labels.samples import Sample, class_names
from ensemble_plugins.io.labels.tables import Columns
from ensemble_plugins.io.once import once
from ensemble_plugins.io.signatures import signatures_of

_TEST_SHARE, _VALIDATION_SHARE = 0.5, 0.2


def _last_classes(samples: list[Sample]) -> cutting.Halves:
    most = 1 - 2 / max(4, len(class_names(samples)))  # a search needs two classes
    return split_classes(samples, min(1 - _VALIDATION_SHARE, most))


_BY_NAME = partial(split_classes, share=1 - _TEST_SHARE), _last_classes
_STABLE = (
    partial(cutting.cut_classes, part="test", share=_TEST_SHARE, least_kept=4),
    partial(cutting.cut_classes, part="val", share=_VALIDATION_SHARE, least_kept=2),
)


def _for_training(samples: list[Sample]) -> list[Sample]:
    """Forget the sides of the test, and its distractors, which share the identity 0 but no look."""
    unasked = {s.label for s in samples if s.camera} - {s.label for s in samples if s.query}
    distractors = {label for label in unasked if not label.strip("0")}
    return [s._replace(query=True, gallery=True) for s in samples if s.label not in distractors]


def _has_cameras(samples: list[Sample]) -> bool:
    unknown = [sample.path for sample in samples if not sample.camera]
    if 0 < len(unknown) < len(samples):
        raise ValueError(
            f"{with_examples('scored images with no camera', unknown)}. The others have one: "
            "fill them in, or pass --columns camera= to score without cameras"
        )
    return not unknown


def _each_picture_once(samples: list[Sample], skipped: list[str]) -> list[Sample]:
    """A query that found its own copy would count as a hit."""
    signatures = signatures_of([s.path for s in samples], [s.label for s in samples])
    groups = copy_groups(signatures).tolist()
    first: dict[int, Sample] = {}
    for group, sample in zip(groups, samples, strict=True):
        if not first.setdefault(group, sample).query and sample.query:
            first[group] = sample
    if copies := {sample.path for sample in set(samples).difference(first.values())}:
        skipped.append(with_examples("copies of an image that is already searched for", copies))
    return list(first.values())


@DATASETS.register_module()
class RetrievalImages(LabelledImages):
    """One split of a data set. docs/formats.md gives the layouts, and explains the keywords.

    ``unlabelled`` has the images of a table's rows with no label.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        layout: str = "folders",
        class_folders: str | None = None,
        columns: str | Columns | None = None,
        images: str | None = None,
        stable_splits: bool = True,
        leave_out: Collection[str] = (),
        **image_options: Any,
    ) -> None:
        skipped: list[str] = []
        unlabelled: list[Sample] = []
        check_choice("layout", layout, LAYOUTS)
        check_choice("split", split, cutting.SPLITS)
        root, is_public = Path(data_root), layout != "folders"
        if is_public:
            listed = once((layout, root), lambda: read_layout(layout, root))
            parts = dict(zip(("train", "test"), listed, strict=True))
            samples = cutting.choose_split(parts, split, *_BY_NAME)
        else:
            listing = listing_of(root, class_folders, columns=columns, images=images)
            parts, skipped, unlabelled = listing.parts, [*listing.skipped], listing.unlabelled
            samples = listing.split(split, stable_splits, _STABLE if stable_splits else _BY_NAME)
        samples = cutting.without(samples, leave_out)
        if split.startswith("all"):
            samples = _for_training(samples)
        require_images((sample.path for sample in samples), root)
        # A copy is from the same camera, whose matches do not count anyway.
        if split in ("val", "test") and not is_public and not _has_cameras(samples):
            samples = _each_picture_once(samples, skipped)
        classes, photos, is_scored = class_names(samples), len(samples), split in ("val", "test")
        if len(classes) < 2:
            raise TooFewImagesError(
                f"the {split} split of {data_root} has {len(classes)} classes in {photos} images, "
                "and needs two classes: add more. Unless the data has splits, half of the classes "
                "test, and a fifth of the rest validate"
            )
        if not is_scored or all(s.query and s.gallery for s in samples):
            samples = with_views(samples, trains=not is_scored)
        self.has_views = len(samples) > photos
        if self.has_views and split == "test":
            warnings.warn(
                f"each test class of {data_root} has one photo, so the queries are augmented views "
                "of it. Real photos are harder to find: to score those, add some as a test split",
                stacklevel=1,
            )
        super().__init__(samples, classes, **image_options)
        self.skipped, self.unlabelled = skipped, cutting.unlabelled_for(samples, parts, unlabelled)
        seen = set(classes).intersection(class_names(parts["train"]))
        if split == "test" and len(parts) > 1 and seen:
            warnings.warn(
                f"{len(seen):,} of the {len(classes):,} test classes of {data_root} also train, "
                "so the scores are for new photos of known classes. For unseen classes, give "
                "only the training split as --data",
                stacklevel=1,
            )

    def _read(self, index: int, plain: bool = False) -> Tensor:
        """A view is the same in every epoch, so that it can be cached as a photo is."""
        image, is_view = super()._read(index, plain), not self.samples[index].gallery
        return view_of(image, index) if self.has_views and is_view else image
