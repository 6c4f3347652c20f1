"""Fine-tunes a ResNet-18 with a split head, lets three runs part from it, and averages them."""

_base_ = "../published/split_head_resnet18.py"

# Lengths are shares of max_epochs: 23 epochs together and 6 for each run, to the baseline's 42.
merge = dict(members=3, start=0.55, length=0.15)
