"""Fine-tunes a pretrained ResNet-18 with three copies of its last stage, and averages them."""

_base_ = "../../_base_/fine_tuning.py"

model = dict(ensemble=dict(members=3, branch_after="layer3"))
merge = dict(members=1, start=0.5, length=0.24)
