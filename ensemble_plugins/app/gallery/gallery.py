"""A gallery that a service opens once.

faiss and the command line's packages are imported on use, since the losses work without them.
"""

import math
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from ensemble_plugins.app.gallery.folder import exists, updating
from ensemble_plugins.app.gallery.store import LabelSource, Settings
from ensemble_plugins.core.checks import check_count
from ensemble_plugins.io.images import expand_images

if TYPE_CHECKING:
    from ensemble_plugins.app.gallery.update import Update
    from ensemble_plugins.app.jobs.retrieval.encoder import Encoder

Source = str | os.PathLike[str]
_IMAGE = str | os.PathLike | Image.Image


def _unit_vectors(values: Any, width: int) -> np.ndarray:
    try:
        if isinstance(values, list) and torch.is_tensor(values[0]):
            values = torch.stack(values)
        if torch.is_tensor(values):
            values = values.detach().to("cpu", torch.float32)
        vectors = np.atleast_2d(np.ascontiguousarray(values, np.float32))
    except (RuntimeError, TypeError, ValueError):
        raise ValueError("give paths and PIL images, or else vectors of one width") from None
    if vectors.shape[1:] != (width,):
        raise ValueError(
            f"expected vectors of shape (count, {width}), got {vectors.shape}. "
            "Give a picture as a path or a PIL image"
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not (usable := np.isfinite(lengths) & (lengths > 0)).all():
        raise ValueError(f"the vector in row {usable.argmin()} is zero, NaN or infinite")
    return vectors / lengths


def _listed(given: Any) -> tuple[Any, bool]:
    """Return one or several images or vectors as a sequence, and whether they are images."""
    if isinstance(given, np.ndarray | torch.Tensor):
        return given, False
    items = [given] if isinstance(given, _IMAGE) else list(given)
    return items, all(isinstance(item, _IMAGE) for item in items)


def _one_each(name: str, values: Any, count: int) -> list[str | None]:
    """Return labels or ids as text, which a whole number such as a product's code becomes."""
    if values is None:
        return [None] * count
    listed = values.tolist() if hasattr(values, "tolist") else values
    if (
        not isinstance(listed, Sequence)
        or isinstance(listed, str)
        or len(listed) != count
        or not all(isinstance(value, str | numbers.Integral | None) for value in listed)
    ):
        raise ValueError(f"{name} must be a list of {count} strings, got {values!r:.80}")
    return [None if value is None else str(value) for value in listed]


class Gallery:
    """Labelled vectors in a folder, with the model that makes them, to search and to change.

    Threads may share a gallery, and processes its folder. Each query sees the latest complete
    update, whoever made it. The model is loaded only when an image first has to be embedded.

    Args:
        index_dir: a folder that ``Gallery.create`` or ``ensemble-plugins index`` wrote.
        device: by default a GPU when there is one.
        params: faiss's search settings, such as ``"nprobe=32"``.
    """

    def __init__(
        self, index_dir: Source, *, device: str | torch.device | None = None, params: str = ""
    ) -> None:
        from ensemble_plugins.app.gallery.reader import Reader

        self.index_dir, self.params = Path(index_dir).absolute(), params
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._loading = threading.Lock()
        self._model: tuple[object, Encoder] | None = None
        self._reader = Reader(self.index_dir, params, self.device)
        self._reader.snapshot()

    @classmethod
    def create(
        cls, folder: Source, model: Source, *, device: str | torch.device | None = None
    ) -> "Gallery":
        """Make an empty gallery in a new folder. ``model`` is a checkpoint or an export."""
        from ensemble_plugins.app.gallery.model import store_model
        from ensemble_plugins.app.jobs.retrieval.embedding import Embedding
        from ensemble_plugins.app.jobs.retrieval.encoder import Encoder

        path, encoder = Path(folder), Encoder(Embedding.read(Path(model)), "cpu")
        with updating(path) as store:
            if exists(path):
                raise FileExistsError(f"{path} holds a gallery already: open it with Gallery(...)")
            store.settings = store_model(path, encoder)
        return cls(path, device=device)

    def __len__(self) -> int:
        with self._reader.reading() as store:
            return store.settings.images

    @property
    def labels(self) -> dict[str, str | None]:
        """Each image's id, and its label if it has one."""
        with self._reader.reading() as store:
            return store.labels()

    @property
    def threshold(self) -> float | None:
        """The score for "not in the catalogue" that the model's training fitted, if it did."""
        with self._reader.reading() as store:
            return store.settings.threshold

    def _least_score(self, threshold: float | str | None, settings: Settings) -> float:
        if threshold is None:
            return -math.inf
        if threshold == "auto" and settings.threshold is None:
            raise ValueError(
                f"the model of {self.index_dir} has no threshold of its own: give a number, or "
                "train it with calibrate=True"
            )
        least: Any = settings.threshold if threshold == "auto" else threshold
        if not isinstance(least, numbers.Real) or not math.isfinite(least):
            raise ValueError(f'the threshold must be a finite number or "auto", got {threshold!r}')
        return float(least)

    def search(
        self,
        queries: Any,
        k: int = 5,
        threshold: float | str | None = None,
        per_label: int | None = None,
        *,
        progress: bool = False,
    ) -> list[dict[str, Any]]:
        """Return each query's ``path`` and at most ``k`` ``neighbours``, the nearest first.

        A neighbour has an ``id``, a ``path``, a ``label``, and its cosine as ``score``.

        Args:
            queries: image files, folders and PIL images. Or vectors, as an array or a tensor of
                shape ``(queries, width)``, or as lists. Only files have a ``path``.
            threshold: the lowest score to return, or ``"auto"`` for the model's own. A query
                without neighbours is then not in the catalogue.
            per_label: the most neighbours with one label. With 1, each is another product.
            progress: whether to show it on standard error while images are embedded.
        """
        from ensemble_plugins.app.gallery.reader import StaleSnapshotError, Wanted

        check_count("k", k)
        if per_label is not None:
            check_count("per_label", per_label)
        items, are_images = _listed(queries)
        if not len(items):
            return []
        images: list[Path | Image.Image] = []
        for item in items if are_images else ():
            images += [item] if isinstance(item, Image.Image) else expand_images([Path(item)])
        while True:
            snapshot = self._reader.snapshot()
            settings = snapshot.settings
            wanted = Wanted(k, self._least_score(threshold, settings), per_label)
            with suppress(StaleSnapshotError):
                if are_images:
                    vectors = self._current_encoder(settings).embed(images, progress=progress)
                else:
                    vectors = _unit_vectors(items, settings.width)
                found = self._reader.neighbours(snapshot, vectors, wanted)
                paths = [str(image) if isinstance(image, Path) else None for image in images]
                pairs = zip(paths or [None] * len(found), found, strict=True)
                return [{"path": path, "neighbours": hits} for path, hits in pairs]

    def add(
        self,
        images: Any,
        labels: Sequence[str | None] | None = None,
        ids: Sequence[str | None] | None = None,
        *,
        replace: bool = False,
    ) -> dict[str, Any]:
        """Add images or vectors, on disk too, and return what ``index`` prints and their ``ids``.

        Args:
            images: files, folders, lists and PIL images. Or vectors, as for ``search``.
            labels: one for each item of ``images``. Without it, folders and lists give their own.
            ids: one for each item. A file's id is otherwise its path, and the id of anything
                else comes from its content. An id that is in the gallery takes the new image.
            replace: whether an id that is already in the gallery may get a different label.
        """
        from ensemble_plugins.app.gallery.catalogue import Catalogue

        items, are_images = _listed(images)
        catalogue, added = Catalogue(), list[str]()

        def edit(update: "Update") -> None:
            rows = items if are_images else _unit_vectors(items, update.settings.width)
            texts = _one_each("labels", labels, len(rows)), _one_each("ids", ids, len(rows))
            if (
                labels is None
                and ids is None
                and all(isinstance(r, str | os.PathLike) for r in rows)
            ):
                added.extend(catalogue.add(update, [*map(Path, rows)], follow_moves=False))
                return
            for item, label, name in zip(rows, *texts, strict=True):
                if isinstance(item, np.ndarray):
                    added.append(update.put_vector(item, label, name))
                elif isinstance(item, Image.Image):
                    added.append(update.put_picture(item, label, name))
                else:
                    paths = catalogue.images_of(Path(item))
                    added.extend(update.put_file(p, label, LabelSource.HAND, name) for p in paths)

        counts, skipped = self._change(edit, replace), catalogue.skipped
        return {**counts, "ids": added, **({"skipped": skipped} if skipped else {})}

    def remove(self, images: Source | int | Iterable[Source | int]) -> dict[str, Any]:
        """Drop ids, files, or all files below a folder from the gallery. The files stay."""
        names: Any = (
            [images] if isinstance(images, str | os.PathLike | numbers.Integral) else images
        )

        def edit(update: "Update") -> None:
            for name in names:
                update.remove(str(name))

        return self._change(edit)

    def _change(self, edit: Callable[["Update"], None], replace: bool = False) -> dict[str, Any]:
        from ensemble_plugins.app.gallery.update import Update

        if not exists(self.index_dir):
            raise FileNotFoundError(f"no index in {self.index_dir}: it was moved or deleted")
        with updating(self.index_dir) as store:
            edit(update := Update(store, store.settings, replace=replace))
            return update.commit(lambda images: self._encoder(update.settings).embed(images))

    def _current_encoder(self, settings: Settings) -> "Encoder":
        from ensemble_plugins.app.gallery.reader import StaleSnapshotError

        try:
            return self._encoder(settings)
        except (OSError, ValueError):
            if self._reader.snapshot().settings.embedding != settings.embedding:
                raise StaleSnapshotError from None  # an update has just removed its files
            raise

    def _encoder(self, settings: Settings) -> "Encoder":
        from ensemble_plugins.app.gallery.model import stored_encoder

        with self._loading:
            if self._model is None or self._model[0] != settings.embedding:
                encoder, is_stock = stored_encoder(self.index_dir, settings, str(self.device))
                self._model = settings.embedding, encoder
                if is_stock:
                    warnings.warn(
                        f"{self.index_dir} was made without the mean and std that its model "
                        "trained with, which costs accuracy: run `index` on it again",
                        stacklevel=1,
                    )
            return self._model[1]
