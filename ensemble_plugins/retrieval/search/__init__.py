"""Finding neighbours: exactly for the metrics, and in a stored gallery."""

from ensemble_plugins.retrieval.search.evaluation import search_metrics
from ensemble_plugins.retrieval.search.ranking import Items

__all__ = ["Items", "search_metrics"]
