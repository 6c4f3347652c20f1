"""Finding image files, and reading each as the picture a person sees."""

import os
import struct
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

Levels = Sequence[float] | None
"""The values that become black and white in an image of more than 8 bits."""

MAX_PIXELS = 80_000_000
MAX_ASPECT = 1000
EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)


_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OVERSHOOT = 0.1  # of the range, as resampling leaves it in a float image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    # Scaling the short side up to a network's size would fill the memory.
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(
            f"at {image.width} x {image.height}, one side is over {MAX_ASPECT:,} times the other"
        )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory and ignores its orientation.
        with open(path, "rb") as file:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file)
            _check_size(image)
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"no image at {path}") from None
    except MemoryError:
        raise OSError(f"not enough memory to read {path}: free some, or scale it down") from None
    except Exception as error:  # the decoders have no one exception for a damaged file
        known = not isinstance(error, Image.UnidentifiedImageError)
        reason = (str(error) or type(error).__name__) if known else "not a known format"
        raise ValueError(f"cannot read the image {path} ({reason}): replace or remove it") from None


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, TypeError, ValueError, struct.error):  # a viewer ignores broken EXIF too
        return None


def image_size(path: Path) -> tuple[int, int]:
    """Return the width and height that ``read_image`` gives, from the header alone."""
    with _opened(path) as image:
        already_turned = ExifTags.Base.Orientation in getattr(image, "tag_v2", ())  # a TIFF
        on_its_side = _orientation(image) in (5, 6, 7, 8) and not already_turned
        return image.size[::-1] if on_its_side else image.size


def _white_level(values: np.ndarray) -> int:
    """Return the value that means white in a 32-bit image, whose file does not say."""
    low, high = float(values.min()), float(values.max())
    whole = values.dtype.kind != "f" or bool((values == np.rint(values)).all())
    for white in (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535):
        if high <= white * (1 + _OVERSHOOT):
            if low >= -_OVERSHOOT * min(white, high) and (white == 1 or whole or high > white / 16):
                return white
            break
    raise ValueError(f"its values run from {low:g} to {high:g}, not from 0 to 1, 255 or 65,535")


def check_levels(levels: Levels) -> None:
    is_pair = isinstance(levels, list | tuple) and len(levels) == 2
    numbers = [n for n in levels or () if isinstance(n, int | float)] if is_pair else []
    if levels is not None and not (
        len(numbers) == 2 and -np.inf < numbers[0] < numbers[1] < np.inf
    ):
        raise ValueError(f"levels must be None or two rising numbers, got {levels!r}")


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Any) -> bool:
    """Whether an opened file has 16 bits in each of several channels. Pillow keeps the top 8."""
    if image.format == "TIFF":
        bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
        return image.mode in ("RGB", "RGBA") and 16 in bits
    if image.format == "PNG" and image.tile:
        return ";16" in image.tile[0].args and not _is_deep_grey(image)
    return False


def _deep_colours(path: Path) -> np.ndarray:
    """Return ``(height, width, 3)`` values as they are stored, turned only if Pillow turns them."""
    import cv2  # which mmengine brings

    if (values := cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError(f"cannot read the 16-bit colours of {path}: save it as PNG")
    return values[..., 2::-1]


def _to_bytes(values: np.ndarray, low: float, high: float) -> Image.Image:
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    scaled = (values - np.float64(low)) / ((high - low) / 255)
    return Image.fromarray(np.rint(scaled).clip(0, 255).astype(np.uint8))


def upright_rgb(image: Image.Image, levels: Levels = None) -> Image.Image:
    """Return a picture as 8-bit RGB, upright by its EXIF rotation, with transparency over white.

    Without ``levels``, an image of more than 8 bits spans all that its type can hold.
    """
    upright = _upright_rgb(image, levels)
    upright = upright.copy() if upright is image else upright
    upright.info = {}  # so that nothing turns it a second time
    return upright


def _upright_rgb(image: Image.Image, levels: Levels) -> Image.Image:
    _check_size(image)
    file = getattr(image, "filename", "") or getattr(getattr(image, "fp", None), "name", "")
    colours = _deep_colours(Path(file)) if levels and file and _is_deep_colour(image) else None
    image.load()  # which turns a TIFF, and drops its tag
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
    has_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM") or bits == (16,)
    # ImageOps.exif_transpose also rewrites the other tags, and fails on one of the wrong type.
    turn = _UPRIGHT.get(_orientation(image))
    if _is_deep_grey(image):  # Pillow would clip them at 255
        values, is_16 = np.asarray(image), has_16_bits and image.mode != "F"
        image = _to_bytes(values, *(levels or (0, 65535 if is_16 else _white_level(values))))
    elif levels and colours is not None:
        stored, image = image, _to_bytes(colours, *levels)
        if stored.mode.endswith("A"):
            image.putalpha(stored.getchannel("A"))
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: Path, levels: Levels = None, least_side: int | None = None) -> Image.Image:
    """Read an image as ``upright_rgb`` returns it.

    With ``least_side``, a JPEG is decoded at as little as an eighth of its size, but no smaller.
    """
    with _opened(path) as stored:
        if least_side and min(stored.size) >= 2 * least_side:
            stored.draft(None, (least_side, least_side))
        image = _upright_rgb(stored, levels)
        if image is stored:  # the same pixels, without the file's tags
            image = image._new(image.im)
        image.info = {}
        return image


def deep_values(path: Path) -> np.ndarray | None:
    """Return the stored values of an image of more than 8 bits, and None for any other."""
    with _opened(path) as image:
        if _is_deep_colour(image):
            return _deep_colours(path)
        return np.asarray(image) if _is_deep_grey(image) else None


def _own_levels(path: Path) -> Levels:
    values = deep_values(path)
    if values is None:
        return None
    low, high = float(values.min()), float(values.max())
    return (low, high) if low < high else (low - 1, high + 1)


def read_for_display(path: Path, least_side: int | None = None) -> Image.Image:
    """Return ``read_image``, with an image of more than 8 bits stretched over its own range."""
    return read_image(path, _own_levels(path), least_side)


def unreadable(paths: Iterable[Path]) -> dict[Path, str]:
    """Return what is wrong with each of the images that cannot be read."""
    errors = {}
    for path in paths:
        try:
            read_for_display(path, least_side=1)
        except (OSError, ValueError) as error:
            errors[path] = str(error)
    return errors


def read_preview(path: Path, side: int) -> Image.Image:
    """Return an image squashed to a small square, in a fraction of the time for a JPEG."""
    image = read_for_display(path, side)
    return image.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"no folder at {folder}: check the path")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS and not is_hidden(path.name)


def with_examples(kind: str, paths: Collection[Path]) -> str:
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


def walk_files(folder: Path, repeated: list[Path]) -> Iterator[Path]:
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
    return any(map(is_image, walk_files(folder, [])))


def find_images(folder: Path, skipped: list[str]) -> list[Path]:
    """Return every path to an image under ``folder``, sorted, and tell ``skipped`` of the rest."""
    require_folder(folder)
    repeated: list[Path] = []
    found: list[Path] = []
    others: dict[str, list[Path]] = defaultdict(list)
    for path in walk_files(folder, repeated):
        (found if is_image(path) else others[path.suffix.lower()]).append(path)
    for suffix, paths in sorted(others.items()):
        skipped.append(
            with_examples(f"{suffix or 'unknown'} files, which are not read as images", paths)
        )
    if repeated:
        skipped.append(with_examples("links to a folder that is already read", repeated))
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
        skipped.append(with_examples("further ways to an image that is already counted", repeated))
    return sorted(first.values())


def expand_images(sources: Iterable[Path], skipped: list[str] | None = None) -> list[Path]:
    """Return the given image files, and those inside the given folders."""
    paths = []
    for source in sources:
        if not source.exists():
            raise FileNotFoundError(f"no image or folder at {source}: check the path")
        found = list_images(source, skipped) if source.is_dir() else [source]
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
