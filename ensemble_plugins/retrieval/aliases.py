"""Each module's second name, directly below ``retrieval``.

Programs import by those names, and a model that was pickled whole refers to its classes by them.
"""

import sys
from importlib import import_module

_PACKAGE = "ensemble_plugins.retrieval"
_HOMES = {
    "losses": ("base", "bier", "boosted", "diversity", "miner", "pair_losses", "weighting"),
    "network": ("embedder", "initialisation", "prefix", "trunk"),
    "search": ("calculator", "evaluation", "neighbours"),
}
MODULES = {name: f"{home}.{name}" for home, names in _HOMES.items() for name in names}
MODULES["layouts"] = "data.public_sets"


def provide_aliases() -> None:
    for alias, name in MODULES.items():
        module = sys.modules[f"{_PACKAGE}.{alias}"] = import_module(f"{_PACKAGE}.{name}")
        setattr(sys.modules[_PACKAGE], alias, module)
