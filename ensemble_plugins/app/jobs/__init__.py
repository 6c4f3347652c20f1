"""Classification, retrieval and detection, each as the engine's ``Job``."""
