"""Loading a config, and deriving the configs of the runs that it asks for."""
