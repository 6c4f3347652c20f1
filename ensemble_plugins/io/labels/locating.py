"""Finding the image that a row means, where it gives an id or a path from another machine."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ensemble_plugins.io.images import is_image, require_folder, walk_files
from ensemble_plugins.io.labels.entries import Entry
from ensemble_plugins.io.split_names import split_named


def _key(name: str) -> str:
    """Windows ignores letter case, and a spreadsheet drops an id's leading zeros."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", unicodedata.normalize("NFC", name).casefold())


def _shared_ending(folders: Sequence[str], path: Path) -> int:
    pairs = zip(reversed(folders), reversed(path.parent.parts), strict=False)
    differ = [_key(ours) != _key(theirs) for ours, theirs in pairs]
    return [*differ, True].index(True)


def _search(entries: Sequence[Entry], names: Sequence[str], folder: Path) -> list[Path | None]:
    """Return each row's image among all below ``folder``, or None where it is missing."""
    index = defaultdict(list)
    for path in filter(is_image, walk_files(folder, [])):
        for key in {_key(path.name), _key(path.stem)}:
            index[key].append(path)
    options = [
        [folder / name] if os.path.isfile(folder / name) else index[_key(name.rpartition("/")[2])]
        for name in names
    ]
    rows_in = Counter(parent for paths in options for parent in {path.parent for path in paths})

    def fit(entry: Entry, name: str, path: Path) -> tuple[int, ...]:
        *folders, last = name.split("/")
        places = path.parent.parts[len(folder.parts) :]
        parts = {*map(split_named, places)}
        return (
            _shared_ending(folders, path),
            entry.label in places,
            (entry.part or split_named(entry.row.path.stem) or "") in parts,
            rows_in[path.parent] == len(entries),
            "train" in parts,
            last in (path.name, path.stem),
        )

    found: list[Path | None] = []
    dropped: list[tuple[str, ...]] = []  # the start of each row's path, which does not exist here
    preferred, passed_over = set(), set()
    for entry, name, paths in zip(entries, names, options, strict=True):
        ranked = sorted(((fit(entry, name, path), path) for path in paths), reverse=True)
        if ranked[1:]:
            if ranked[0][0] == ranked[1][0]:
                raise ValueError(
                    f"{entry.row.path}, line {entry.row.line}: {entry.name!r} could be "
                    f"{ranked[1][1]} or {ranked[0][1]}. Pass --images DIR, or give fuller paths"
                )
            preferred.add(ranked[0][1].parent)
            passed_over |= {path.parent for _, path in ranked[1:]}
        found.append(ranked[0][1] if ranked else None)
        folders = name.split("/")[:-1]
        is_whole = not ranked or ranked[0][1] == folder / name
        dropped.append(() if is_whole else tuple(folders[: len(folders) - ranked[0][0][0]]))

    # A namesake must not stand in for a missing image. It lies in a folder that the other rows
    # do not mean, or it matches less of its path than they do.
    starts = {start for start, path in zip(dropped, found, strict=True) if path}
    for number, (start, match) in enumerate(zip(dropped, found, strict=True)):
        is_absolute = bool(re.match(r"/|\w:/", names[number]))
        matches_less = any(start[:length] in starts for length in range(is_absolute, len(start)))
        if matches_less or (
            match and match.parent in passed_over and match.parent not in preferred
        ):
            found[number] = None
    return found


def locate_images(entries: Sequence[Entry], folder: Path) -> list[Path]:
    """Return each row's image, which lies at its path below ``folder`` or anywhere below that."""
    require_folder(folder)
    names = [entry.name.replace("\\", "/") for entry in entries]
    if all(map(os.path.isfile, direct := [folder / name for name in names])):
        return direct
    found = _search(entries, names, folder)
    if missing := [entry for entry, path in zip(entries, found, strict=True) if not path]:
        first = missing[0]
        raise FileNotFoundError(
            f"{len(missing):,} of the images listed in {first.row.path} are missing from {folder}, "
            f"first {first.name!r} on line {first.row.line}. Unpack them, or pass --images DIR"
        )
    return [path for path in found if path]
