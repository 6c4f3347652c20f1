"""What turns a timm model into an ensemble, and back. It needs no mmengine."""
