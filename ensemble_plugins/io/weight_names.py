"""What a tensor is for, as far as its name in a user's file tells."""

import re
from collections.abc import Mapping

from torch import Tensor

_AVERAGES = (
    "ema(model|net)?|(model|net)ema|swa|averaged|polyak|shadow (params|weights|model)"
    "|moving average"
)
# Only as a whole part of a name: `model.avg_pool` and `shadow_head` are layers.
_AVERAGE_PART = re.compile(
    r"(^|\.)(shadow|(model|net)_(avg|average)|(avg|average)_(model|net|weights|params))"
    r"(_state_dict)?(\.|$)"
)
# A margin loss, such as ArcFace, keeps a vector for each class.
_PROXIES = (
    "margin|arc|aam|(arc|cos|sphere|ada|mag|elastic|curricular)(face|margin)|cos face|sphere face"
    "|am ?softmax|metric fc|partial fc|proxy|proxies|cent(er|re)s|adacos|sub ?cent(er|re)"
)
_FOR_TRAINING = (
    "ensemble|criteri(on|a)s?|loss(es|fn|func)?|optim(i[sz]ers?)?|teachers?|miner|queue"
    "|(class|pos) weights?"
)


def has_word(name: str, words: str) -> bool:
    """Whether a name has one of the ``words``, which are a pattern in lower case.

    >>> has_word("callbacks.EMACallback", "ema"), has_word("schema", "ema")
    (True, False)
    """
    spaced = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return bool(re.search(rf"\b({words})\b", spaced))


def only_trains(name: str) -> bool:
    """Whether a name puts a weight in an ensemble's head, a loss, an optimiser or a teacher."""
    return has_word(name, _FOR_TRAINING)


def is_proxy(name: str) -> bool:
    """Whether a tensor is a margin loss's own. One in a layer inside that loss may be anything."""
    return has_word(".".join(name.split(".")[-2:]), _PROXIES)


def is_in_proxies(name: str) -> bool:
    return has_word(name, _PROXIES)


def is_averaged(name: str) -> bool:
    """Whether a name is in a moving average, and not in the live model that one may hold."""
    is_named_so = has_word(name, _AVERAGES) or bool(_AVERAGE_PART.search(name))
    return is_named_so and not has_word(name, "online|collected|backup")


def is_gem_power(name: str) -> bool:
    return name.rpartition(".")[2] in ("p", "gem_p", "pool_p")


def below(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def splittings(name: str) -> list[tuple[str, str]]:
    """Return each way to read a name as a module's prefix and a name inside that module."""
    starts = (0, *(dot.end() for dot in re.finditer(r"\.", name)))
    return [(name[:start], name[start:]) for start in starts]
