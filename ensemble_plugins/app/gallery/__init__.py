"""The searchable store of images and their vectors."""
