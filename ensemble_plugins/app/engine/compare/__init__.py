"""Training a config beside its baseline, and reporting the result."""
