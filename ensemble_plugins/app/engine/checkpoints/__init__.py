"""Reading checkpoints, and starting a model from one."""
