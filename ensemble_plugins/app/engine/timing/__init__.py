"""Forecasting how long a command takes, and fitting it into ``--time``."""
