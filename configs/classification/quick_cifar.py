"""CIFAR-10 Quick from scratch, on a schedule short enough for a CPU."""

_base_ = "../_base_/classification.py"

model = dict(name="cifar_quick")
