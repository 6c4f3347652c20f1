"""Knowledge distillation for detectors, from frozen backbones and from trained detectors."""
