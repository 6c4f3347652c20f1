"""The face benchmarks' files."""
