"""The hooks that every training run may have."""
