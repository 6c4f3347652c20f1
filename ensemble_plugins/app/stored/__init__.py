"""Readers of what earlier releases wrote."""
