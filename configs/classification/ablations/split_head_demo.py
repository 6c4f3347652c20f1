"""The split head and its activation loss, on the demo's digits, in seconds. Needs no data."""

_base_ = "../../_base_/classification.py"
demo_data = True

model = dict(name="test_resnet")
train_dataloader = dict(batch_size=32)
