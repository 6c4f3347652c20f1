"""Finding image files, and reading each as the picture a person sees."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 80_000_000
EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"no image at {path}") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"cannot read the image {path} ({error}): replace or remove it") from None


def image_size(path: Path) -> tuple[int, int]:
    """Return the width and height that ``read_image`` gives, from the header alone."""
    with _opened(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size[::-1] if on_its_side else image.size


def read_image(path: Path) -> Image.Image:
    """Read an image as 8-bit RGB, upright by its EXIF rotation, with transparency over white."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
            levels = np.rint(np.asarray(image) / 257).clip(0, 255)
            image = Image.fromarray(levels.astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def check_image(path: Path) -> None:
    """Raise what ``read_image`` would for a damaged file, in a fraction of the time for a JPEG."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"no folder at {folder}: check the path")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS and not is_hidden(path.name)


def such_as(kind: str, paths: Collection[Path]) -> str:
    """Describe files that were left out, in one line."""
    shown = ", ".join(map(str, sorted(paths)[:3]))
    return f"{kind} ({len(paths):,}): {shown}{', ...' if len(paths) > 3 else ''}"


def file_identity(path: Path) -> object:
    """Return a value that is the same for every path and link to one file or folder."""
    try:
        status = path.stat()
    except OSError:  # a broken link, which is reported when it is read
        return path
    # Some network file systems number no files.
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _walk(folder: Path, repeated: list[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden. Each folder is entered once, by a link only at last."""
    pending, seen = deque([folder]), set()
    while pending:
        parent = pending.popleft()
        if (identity := file_identity(parent)) in seen:
            repeated.append(parent)
            continue
        seen.add(identity)
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            if is_hidden(entry.name):
                continue
            if not entry.is_dir():
                yield parent / entry.name
            elif entry.is_symlink():
                pending.append(parent / entry.name)
            else:
                pending.appendleft(parent / entry.name)


def holds_images(folder: Path) -> bool:
    return any(map(is_image, _walk(folder, [])))


def find_images(folder: Path, skipped: list[str]) -> list[Path]:
    """Return every path to an image under ``folder``, sorted, and tell ``skipped`` of the rest."""
    require_folder(folder)
    repeated: list[Path] = []
    found, others = [], defaultdict(list)
    for path in _walk(folder, repeated):
        (found if is_image(path) else others[path.suffix.lower()]).append(path)
    for suffix, paths in sorted(others.items()):
        skipped.append(such_as(f"{suffix or 'unknown'} files, which are not read as images", paths))
    if repeated:
        skipped.append(such_as("links to a folder that is already read", repeated))
    return sorted(found)


def list_images(folder: Path, skipped: list[str] | None = None) -> list[Path]:
    """Return the images at any depth under ``folder``, sorted, each file once.

    ``skipped`` gains a line for each kind of file that is left out, but for hidden ones.
    """
    skipped = [] if skipped is None else skipped
    paths = find_images(folder, skipped)
    first: dict[object, Path] = {}
    for path in sorted(paths, key=Path.is_symlink):
        first.setdefault(file_identity(path), path)
    if repeated := set(paths).difference(first.values()):
        skipped.append(such_as("further ways to an image that is already counted", repeated))
    return sorted(first.values())


def expand_images(sources: Iterable[Path]) -> list[Path]:
    """Return the given image files, and those inside the given folders."""
    paths = []
    for source in sources:
        if not source.exists():
            raise FileNotFoundError(f"no image or folder at {source}: check the path")
        found = list_images(source) if source.is_dir() else [source]
        if not found:
            raise ValueError(f"{source} holds no images ({', '.join(sorted(EXTENSIONS))})")
        paths += found
    return paths


def require_images(paths: Iterable[Path], listed_in: Path) -> None:
    """Refuse a list that names images which are not on disk."""
    missing = [path for path in paths if not path.is_file()]
    if missing:
        raise FileNotFoundError(
            f"{len(missing):,} of the images listed in {listed_in} are missing. "
            f"Unpack the images so that the first of them is at {missing[0]}"
        )
