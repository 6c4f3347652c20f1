"""One change to a gallery, which reads and writes only the rows that it concerns."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ensemble_plugins.app.gallery.compaction import compact
from ensemble_plugins.app.gallery.store import Item, LabelSource, Settings, Step, Store
from ensemble_plugins.io.digests import file_digest

Embed = Callable[[Sequence[Path | Image.Image]], np.ndarray]
_ID_DIGITS = 16


def is_on_disk(item: Item) -> bool:
    """Whether the file that an item was embedded from is still there, and unchanged."""
    path = Path(item.path) if item.path else None
    return path is not None and path.is_file() and file_digest(path) == item.digest


def with_vectors(items: Sequence[Item], vectors: Iterable[np.ndarray]) -> list[Item]:
    pairs = zip(items, vectors, strict=True)
    return [item._replace(vector=vector.astype("<f4").tobytes()) for item, vector in pairs]


class Update:
    """Collects changes, and ``commit`` makes them. Use it inside ``folder.updating``.

    ``settings`` may be changed until then. ``replace`` allows an id to take another label.
    """

    def __init__(self, store: Store, settings: Settings, *, replace: bool = False) -> None:
        self.store, self.may_replace = store, replace
        self.before, self.settings = settings, Settings(**vars(settings))
        self.given: dict[str, Item] = {}
        self.pictures: dict[str, Image.Image] = {}
        self.dropped: set[str] = set()
        self.moved: set[str] = set()
        self.labels_kept, self.prunes = 0, False

    def names_of(self, path: Path) -> list[str]:
        """Return the ids that a file may have in the gallery. The first is for a new one."""
        direct, root = Path(os.path.abspath(path)), self.settings.root
        ways = path.parent.resolve() / path.name, direct, path.resolve()
        # A class's folder may be a link that leads out of the root.
        inside = [way for way in (direct, *ways) if root and way.is_relative_to(root)]
        return [*dict.fromkeys(map(str, (*inside, *ways)))]

    def _labelled(self, new: Item, old: Item | None) -> Item:
        """Return ``new`` with the label that it is to have, given what its id has now."""
        if old is None or old.label is None:
            return new
        kept = new._replace(label=old.label, labelled_by=old.labelled_by)
        if new.label == old.label:
            return kept._replace(labelled_by=max(old.labelled_by, new.labelled_by))
        if self.may_replace:
            return kept if new.label is None else new
        is_same_image, is_outranked = new.digest == old.digest, new.labelled_by < old.labelled_by
        if new.label is None and (is_same_image or old.labelled_by == LabelSource.FOLDER):
            return kept
        if new.label is not None and is_outranked and is_same_image:
            self.labels_kept += 1
            return kept
        if is_same_image and new.labelled_by != LabelSource.HAND:  # its folder or list has changed
            return new
        what = "another image" if new.label is None else repr(new.label)
        raise ValueError(
            f"{new.id} is in the gallery as {old.label!r}, so nothing was changed. To add {what} "
            "beside it, use another id or file name. To replace it, pass replace=True or --replace"
        )

    def _put(self, new: Item, old: Item | None = None) -> str:
        earlier = self.given.get(new.id)
        if earlier and earlier.digest != new.digest:
            raise ValueError(f"two different images were given the id {new.id!r}: change one")
        self.given[new.id] = self._labelled(new, earlier or old or self.store.get(new.id))
        return new.id

    def put_file(
        self,
        path: Path,
        label: str | None,
        source: LabelSource,
        name: str | None = None,
        *,
        may_have_moved: bool = False,
    ) -> str:
        """Add a file under the id ``name`` or else under its path, and return that id."""
        digest, names = file_digest(path), self.names_of(path)
        if name is not None:
            return self._put(Item(name, names[0], label, source, digest))
        new = Item(names[0], names[0], label, source, digest)
        if old := next(filter(None, map(self.store.get, names)), None):
            return self._put(new._replace(id=old.id, path=old.id), old)
        twins = self.store.with_digest(digest)
        if old := next((twin for twin in twins if twin.path in names), None):  # under its own id
            return self._put(new._replace(id=old.id, path=old.path), old)
        for twin in twins if may_have_moved else ():
            if twin.id == twin.path and twin.id not in self.moved and not os.path.exists(twin.id):
                self.moved.add(twin.id)
                return self._put(new, twin)
        return self._put(new)

    def put_picture(self, picture: Image.Image, label: str | None, name: str | None) -> str:
        """Add a picture. Without a ``name``, the start of its digest is its id."""
        facts = picture.mode, picture.size, picture.getpalette(), picture.getexif().get(0x0112)
        digest = hashlib.sha256(repr(facts).encode() + picture.tobytes()).hexdigest()
        self.pictures[digest] = picture
        return self._put(Item(name or digest[:_ID_DIGITS], None, label, LabelSource.HAND, digest))

    def put_vector(self, vector: np.ndarray, label: str | None, name: str | None) -> str:
        digest = hashlib.sha256(data := vector.astype("<f4").tobytes()).hexdigest()
        name = name or digest[:_ID_DIGITS]
        return self._put(Item(name, None, label, LabelSource.HAND, digest, data))

    def remove(self, name: str) -> None:
        """Drop an id, a file, or all files below a folder. They need no longer be on disk."""
        ways, root = [name], self.settings.root
        if name.strip() and not self.store.get(name):
            ways = self.names_of(Path(name)) + ([str(Path(root, name))] if root else [])
        found = [way for way in ways if self.store.get(way)][:1]
        for folder in ways if name.strip() else ():
            found = found or self.store.ids_starting(os.path.join(folder, ""))
        if not found:
            raise ValueError(f"{name} is not in the gallery, so nothing was removed")
        self.dropped.update(found)

    def prune(self) -> None:
        """Drop all that this update was not given."""
        self.dropped |= self.store.labels().keys() - self.given.keys() - self.moved
        self.prunes = True

    def _take_all_to_the_new_model(self) -> None:
        settled = self.given.keys() | self.dropped | self.moved
        staying = [item for item in self.store.items() if item.id not in settled]
        if lost := [item.id for item in staying if not is_on_disk(item)]:
            raise FileNotFoundError(
                f"another model must embed every image again, and {len(lost):,} have no file or a "
                f"changed one, such as {lost[0]}: put the files back, or drop them with --prune"
            )
        self.given = {item.id: item._replace(vector=b"") for item in staying} | self.given

    def _embedded(self, items: list[Item], embed: Embed, *, reuse: bool) -> tuple[list[Item], int]:
        """Return the items with their vectors, and how many images had to be embedded."""
        vectors = {item.digest: item.vector for item in items if item.vector}
        for item in items if reuse else ():
            if item.digest not in vectors and (twins := self.store.with_digest(item.digest)):
                vectors[item.digest] = twins[0].vector
        new = [*{item.digest: item for item in items if item.digest not in vectors}.values()]
        if new:
            images = [Path(item.path) if item.path else self.pictures[item.digest] for item in new]
            vectors |= {item.digest: item.vector for item in with_vectors(new, embed(images))}
        return [item._replace(vector=vectors[item.digest]) for item in items], len(new)

    def _keep_for_restore(self, outgoing: list[Item], incoming: list[Item]) -> int:
        """Keep a prune, or any update that loses most images, and then return how many it loses."""
        # By content: a folder that was only moved loses nothing, and new photos under old names do.
        staying, had = {item.digest for item in incoming}, {item.id for item in outgoing}
        lost = sum(item.digest not in staying for item in outgoing)
        loses_most = 2 * lost > self.before.images
        if loses_most or (self.prunes and self.dropped):
            added = [item.id for item in incoming if item.id not in had]
            self.store.keep(Step(self.before, outgoing, added))
            self.store.forget_old_steps()
        return lost if loses_most else 0

    def commit(self, embed: Embed) -> dict[str, Any]:
        """Make the changes, and return their counts."""
        store, settings = self.store, self.settings
        same_model = settings.embedding == self.before.embedding
        if not same_model:
            self._take_all_to_the_new_model()
        old = {name: store.get(name) for name in (*self.dropped, *self.moved, *self.given)}
        changed = [
            item
            for item in self.given.values()
            if not same_model or (old[item.id] or ())[:5] != item[:5]
        ]
        incoming, embedded = self._embedded(changed, embed, reuse=same_model)
        leaving = (*sorted(self.dropped | self.moved), *(item.id for item in incoming))
        outgoing = [*filter(None, map(old.get, leaving))]
        lost = self._keep_for_restore(outgoing, incoming)
        exchange(store, self.before, settings, outgoing, incoming)
        if lost:
            warnings.warn(
                f"This update drops {lost:,} of the {self.before.images:,} images in "
                f"{store.folder}. `ensemble-plugins restore {store.folder}` brings them back",
                stacklevel=1,
            )
        counts = {"images": settings.images, "embedded": embedded, "removed": len(self.dropped)}
        rare = {"moved": len(self.moved), "labels_kept": self.labels_kept}
        counts |= {key: count for key, count in rare.items() if count}
        return {**counts, "factory": settings.factory, **settings.recall}


def exchange(
    store: Store, before: Settings, after: Settings, outgoing: list[Item], incoming: list[Item]
) -> None:
    """Replace some rows by others, and store ``after`` with its counts and its index."""
    store.delete(item.id for item in outgoing)
    store.insert(incoming)
    same_model = after.embedding == before.embedding
    known = {item.digest for item in outgoing} if same_model else set()
    after.images = before.images - len(outgoing) + len(incoming)
    after.changes += len(outgoing) + len(incoming)
    after.added_since_training += sum(item.digest not in known for item in incoming)
    after.must_train |= not same_model
    compact(store, after, new_factory=after.factory != before.factory)
    store.settings = after
