"""Finding neighbours: exactly for the metrics, and in a stored gallery."""
