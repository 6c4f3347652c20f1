"""A tiny timm ResNet on 300 of scikit-learn's handwritten digits. Needs no data."""

_base_ = "../_base_/classification.py"
demo_data = True

model = dict(name="test_resnet")
train_dataloader = dict(batch_size=32)
