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
_WORD = "|".join(SPLIT_NAMES)
_FILLER = "(?:set|data|dataset|split|images?|imgs?|files|labels|list)"
_NAME = re.compile(
    rf"(?:(?:{_FILLER}|seg)[ _-]?)?({_WORD})(?:[ _-]?{_FILLER})?(?:[ _-]?(?:19|20)\d\d)?"
)


def part_named(name: str) -> str | None:
    """Return the part that a folder's name, a file's stem or a table's cell stands for, if any.

    >>> [part_named(name) for name in ("Train", "validation", "test_set", "val2017", "test tube")]
    ['train', 'val', 'test', 'val', None]
    """
    match = _NAME.fullmatch(unicodedata.normalize("NFKC", name).strip().lower().removesuffix("."))
    return SPLIT_NAMES[match[1]] if match else None
