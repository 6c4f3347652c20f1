"""The names that people give to the training, validation and test parts of a data set."""

import re
import unicodedata

PARTS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""The part that each word names. Every reader uses this one list."""
SIDES = ("query", "gallery")
"""The two sides of a test by search."""
_SIDE_NAMES = {"query": "query", "queries": "query", "probe": "query", "gallery": "gallery"}
_FILLER = "(?:set|data|dataset|split|images?|imgs?|files|labels|list)"
_NAME, _SIDE = (
    re.compile(
        rf"(?:(?:{_FILLER}|seg)[ _-]?)?({'|'.join(words)})"
        rf"(?:[ _-]?{_FILLER})?(?:[ _-]?(?:19|20)\d\d)?"
    )
    for words in (SPLIT_NAMES, _SIDE_NAMES)
)


def part_named(name: str) -> str | None:
    """Return the part that a folder's name, a file's stem or a table's cell stands for, if any.

    >>> [part_named(name) for name in ("Train", "validation", "test_set", "val2017", "test tube")]
    ['train', 'val', 'test', 'val', None]
    """
    match = _NAME.fullmatch(unicodedata.normalize("NFKC", name).strip().lower().removesuffix("."))
    return SPLIT_NAMES[match[1]] if match else None


def split_named(name: str) -> str | None:
    """Return the part, or else the side of a search, that a name in labelled data stands for.

    >>> [split_named(name) for name in ("Queries", "image_query", "bounding_box_test", "galley")]
    ['query', 'query', 'test', None]
    """
    name = unicodedata.normalize("NFKC", name).strip().lower().removeprefix("bounding_box_")
    match = _SIDE.fullmatch(name)
    return _SIDE_NAMES[match[1]] if match else part_named(name)
