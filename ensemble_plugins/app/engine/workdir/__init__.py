"""A run's folder, and when the run in it can be reused."""
