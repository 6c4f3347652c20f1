"""What turns an image into a vector: the trunk, the embedder, and how they start."""

from ensemble_plugins.retrieval.network.trunk import PROBED, block_names, shorten

__all__ = ["PROBED", "block_names", "shorten"]
