"""From a trained checkpoint to what is deployed."""
