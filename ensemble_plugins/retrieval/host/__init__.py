"""What is substituted in pytorch-metric-learning."""
