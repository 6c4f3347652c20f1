"""Fine-tunes a pretrained ResNet-18 as four members, merged into one. For a folder per class."""

_base_ = "../_base_/fine_tuning.py"

# In shares of max_epochs: 10 epochs as one model, then twice 3 epochs for each member.
merge = dict(members=4, start=0.28, rounds=2, length=0.08)
