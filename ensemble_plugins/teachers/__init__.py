"""Frozen networks that a student learns from. Needs torch and timm, but no mmengine."""
