"""Reading images and lists, and atomic writes. Private, and imports no host."""
