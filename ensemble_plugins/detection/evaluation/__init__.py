"""Metrics, and the occlusion report."""
