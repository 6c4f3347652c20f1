"""The default recipe, on the backbone and input size that suit your images and your --latency."""

_base_ = ["./ensemble_resnet18.py", "../_base_/candidates.py"]

model = dict(name="auto")
train_dataloader = dict(dataset=dict(size="auto"))
test_dataloader = dict(dataset=dict(size="auto"))
