"""What turns an image into a vector: the trunk, the embedder, and how they start."""
