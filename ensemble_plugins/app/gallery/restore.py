"""Undoing a prune, or any update that dropped most of a gallery."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ensemble_plugins.app.gallery.folder import exists, updating
from ensemble_plugins.app.gallery.store import Item, Settings, Step, checked_files
from ensemble_plugins.app.gallery.update import exchange, is_on_disk, with_vectors

_RESTORED = ("model", "width", "threshold", "stock_normalisation", "root", "classes")


def _embedded_again(folder: Path, settings: Settings, items: list[Item], device: str) -> list[Item]:
    if not (items := [*filter(is_on_disk, items)]):
        return []
    from ensemble_plugins.app.gallery.model import stored_encoder

    encoder, _ = stored_encoder(folder, settings, device)
    return with_vectors(
        items, encoder.embed([Path(str(item.path)) for item in items], progress=True)
    )


def restore_index(folder: Path, device: str = "cpu") -> dict[str, Any]:
    """Undo the latest such update, and leave what was added after it.

    The images that this removes are saved for a later restore, so no call loses an image.
    """
    if not exists(folder):
        raise FileNotFoundError(f"no index in {folder}: make one with `index`")
    with updating(folder) as store:
        if not (step := store.take_step()):
            raise ValueError(
                f"{folder} has no earlier gallery: one is kept by `index --prune`, and by any "
                "update that drops over half of the images"
            )
        before, incoming = store.settings, list(step.dropped)
        after = replace(before, **{key: getattr(step.settings, key) for key in _RESTORED})
        checked_files(folder, after.model)
        present = store.labels()
        undone = {*(present if step.added is None else step.added), *(i.id for i in incoming)}
        outgoing = [*filter(None, (store.get(name) for name in present if name in undone))]
        if after.embedding != before.embedding:
            outgoing = store.items()
            staying = [item for item in outgoing if item.id not in undone]
            incoming += _embedded_again(folder, after, staying, device)
        if step.added is None:  # a whole gallery, as version 2 kept it, comes with its own index
            before = replace(before, factory=step.settings.factory)
            after.factory, after.must_train = before.factory, True
        if set(outgoing) - set(incoming):
            added = None if step.added is None else [i.id for i in incoming if i.id not in present]
            store.keep(Step(store.settings, outgoing, added), last=True)
        exchange(store, before, after, outgoing, incoming)
    restored = sum(item.id not in present for item in incoming)
    counts = {"images": after.images, "restored": restored, "replaced": before.images}
    return {**counts, "root": after.root}
