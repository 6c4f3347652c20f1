"""Which images train, validate and test, and how they are loaded."""
