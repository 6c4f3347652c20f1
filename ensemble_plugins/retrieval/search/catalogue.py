"""The images that go into a gallery, with the labels that training would give them."""

import warnings
from pathlib import Path

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.io.images import expand_images, file_identity
from ensemble_plugins.io.labels.samples import CLASS_FOLDERS, Sample
from ensemble_plugins.io.labels.splits import read_parts

Catalogue = dict[Path, str | None]
"""Each image's label, if it has one."""


def is_listing(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()


def _samples(source: Path, classes: str, skipped: list[str]) -> list[Sample]:
    return [sample for part in read_parts(source, classes, skipped).values() for sample in part]


def images_of(source: Path, skipped: list[str]) -> list[Path]:
    """Return an image, or those of a folder or a list. ``skipped`` gains what is left out."""
    if is_listing(source):
        return [sample.path for sample in _samples(source, "top", skipped)]
    return expand_images([source], skipped)


def read_catalogue(source: Path, classes: str, skipped: list[str]) -> Catalogue:
    """Return the same images with their labels. One in no class's folder has none."""
    check_choice("--classes", classes, CLASS_FOLDERS)
    if is_listing(source):
        return {sample.path: sample.label for sample in _samples(source, classes, skipped)}
    paths, samples = images_of(source, skipped), []
    if source.is_dir() and (
        any(path.parent != source for path in paths)
        or any(is_listing(p) and p.name.lower().startswith("train") for p in source.iterdir())
    ):
        try:
            samples = _samples(source, classes, [])
        except (FileNotFoundError, ValueError) as error:  # a gallery is of use without labels too
            warnings.warn(f"The images of {source} get no labels: {error}", stacklevel=1)
    labels = {file_identity(sample.path): sample.label for sample in samples}
    return {path: labels.get(file_identity(path)) for path in paths}
