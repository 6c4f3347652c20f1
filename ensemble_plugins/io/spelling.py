"""Names of classes and groups that were typed in more than one way."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal


def tidy(name: str) -> str:
    """Remove the differences that cannot be seen, and a whole number's ``.0``."""
    visible = re.sub("[\0\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", name))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(visible.split()))


def _loosely(name: str) -> str:
    if re.fullmatch(r"\d+(\.\d+)?[eE][+-]\d\d", name):
        name = f"{Decimal(name).normalize():f}"
    if len(name) == 1 and not name.isdecimal():
        return name  # the letters A and a are two classes
    name = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").removesuffix(".")
    return name.lstrip("0") or "0" if name.isdecimal() else name


def merged_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map the names that may mean one thing to the first of them.

    This is for groups and cameras, where it is safe to take two for one, and a leak otherwise.

    >>> merged_spellings(["7", "007", "7.0", "p 1", "P01"])
    {'007': '007', '7': '007', '7.0': '007', 'P01': 'P01', 'p 1': 'P01'}
    """
    first: dict[tuple[str, ...], str] = {}
    merged = {}
    for name in sorted(names):
        loose = _loosely(re.sub(r"^(\d+),0+$", r"\1", tidy(name.removeprefix("'")))).casefold()
        words = [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\d\s.\-+#/:]+", loose)]
        merged[name] = first.setdefault(tuple(words or [name]), name)
    return merged


def one_spelling(places: Mapping[str, object]) -> dict[str, str]:
    """Map each name to its class, given a place where each occurs.

    Names that look the same are one class. Those that differ only in letter case, in how a
    number is written or in a separator may be one class or two, so they are refused.
    """
    spellings = defaultdict(list)
    for name in places:
        spellings[tidy(name)].append(name)
    first: dict[str, str] = {}
    for neat, (name, *_) in spellings.items():
        if (other := first.setdefault(_loosely(neat), name)) != name:
            raise ValueError(
                f"{other!r} ({places[other]}) and {name!r} ({places[name]}) could be one class or "
                "two: spell them alike, or give them clearly different names"
            )
    return {
        name: neat if len(names) > 1 else name
        for neat, names in spellings.items()
        for name in names
    }
