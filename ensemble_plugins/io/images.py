"""Finding image files, and reading each as the picture a person sees."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 80_000_000
EXTENSIONS = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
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
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"no folder at {folder}: check the path")


def list_images(folder: Path) -> list[Path]:
    """Return the images at any depth under ``folder``, sorted, without hidden or stray files."""
    require_folder(folder)
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [Path(parent, name) for name in files if not is_hidden(name)]
    return sorted(path for path in found if path.suffix.lower() in EXTENSIONS)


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
