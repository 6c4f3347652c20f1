"""Fine-tunes a pretrained ResNet-18 with its last layer split, and the activation loss."""

_base_ = "../../_base_/fine_tuning.py"

model = dict(ensemble=dict(members=4))
tune = dict(model=dict(ensemble=dict(diversity_weight=(0.03, 3))))
