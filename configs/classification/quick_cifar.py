"""CIFAR-10 Quick from scratch, on a schedule short enough for a CPU."""

_base_ = "../_base_/classification.py"

model = dict(name="cifar_quick", ensemble=dict(supervised_layers=["stages.2", "neck.1"]))
