"""pytorch-metric-learning losses, and a miner, that train the members."""
