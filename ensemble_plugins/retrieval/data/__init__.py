"""Which images train an embedding, and which test it."""
