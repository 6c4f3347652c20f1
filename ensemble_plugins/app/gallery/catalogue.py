"""The images that go into a gallery, with the labels that training would give them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ensemble_plugins.app.gallery.store import LabelSource
from ensemble_plugins.app.gallery.update import Update
from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.io.images import expand_images, file_identity, require_images
from ensemble_plugins.io.labels.samples import CLASS_FOLDERS, Sample
from ensemble_plugins.io.labels.splits import read_parts
from ensemble_plugins.io.split_names import part_named

Labels = dict[Path, str | None]


def is_listing(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt", ".jsonl")


@dataclass
class Catalogue:
    """Reads images, folders and lists. ``skipped`` gains a line for all that is left out."""

    classes: str | None = None
    """Which folders are classes: ``"top"``, ``"leaf"``, or ``"none"`` for no labels at all."""
    columns: str | None = None
    images: Path | None = None
    """These two describe a table, as they do for training."""
    skipped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.classes is not None:
            check_choice("--classes", self.classes, (*CLASS_FOLDERS, "none"))

    def _samples(self, source: Path, classes: str | None, skipped: list[str]) -> list[Sample]:
        unlabelled: list[Sample] = []
        table: dict[str, Any] = {"columns": self.columns, "images": self.images}
        parts = read_parts(source, classes, skipped, unlabelled=unlabelled, **table)
        return [sample for part in (*parts.values(), unlabelled) for sample in part]

    def _listed(self, source: Path) -> Labels:
        samples = self._samples(source, None, self.skipped)
        require_images((sample.path for sample in samples), source)
        return {sample.path: sample.label or None for sample in samples}

    def images_of(self, source: Path) -> list[Path]:
        """Return an image, or those of a folder or a list."""
        if is_listing(source):
            return [*self._listed(source)]
        return expand_images([source], self.skipped)

    def _by_place(self, folder: Path, paths: list[Path], classes: str | None) -> Labels:
        """Label images by their places below ``folder``. One in no class's folder has none."""
        has_classes = folder.is_dir() and (
            any(path.parent != folder for path in paths)
            or any(is_listing(p) and part_named(p.stem) == "train" for p in folder.iterdir())
        )
        try:
            samples = (
                self._samples(folder, classes, []) if has_classes and classes != "none" else []
            )
        except ValueError as error:
            raise ValueError(
                f"{error}. For a gallery without labels, pass --classes none"
            ) from None
        labels = {file_identity(sample.path): sample.label or None for sample in samples}
        return {path: labels.get(file_identity(path)) for path in paths}

    def add(self, update: Update, sources: Sequence[Path], *, follow_moves: bool) -> list[str]:
        """Put the sources into an update, and return the ids of their images.

        What lies below the gallery's root is labelled by its place there.
        """
        root, stored = update.settings.root, update.settings.classes
        classes, ids = self.classes or stored, []
        found: list[tuple[Labels, LabelSource]] = []
        below_root: list[Path] = []
        for source in sources:
            if is_listing(source):
                found.append((self._listed(source), LabelSource.LIST))
            elif (
                root and stored and (place := Path(update.names_of(source)[0])).is_relative_to(root)
            ):
                below_root += self.images_of(place)
            else:
                found.append(
                    (self._by_place(source, self.images_of(source), classes), LabelSource.FOLDER)
                )
        if root and below_root:
            found.append((self._by_place(Path(root), below_root, classes), LabelSource.FOLDER))
        for labels, rank in found:
            for path, label in labels.items():
                ids.append(update.put_file(path, label, rank, may_have_moved=follow_moves))
        return ids
