"""The steps of a run. Each takes the run and a checkpoint, and returns a checkpoint."""
