"""The maths, on torch alone. Private: use it through the three adapters."""
