"""What is registered with timm, or substituted in it."""
