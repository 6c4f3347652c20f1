"""ATSS with members and a long schedule, on EfficientNet-B0 or any --model, for your boxes."""

_base_ = "./taught_atss.py"

teachers = None
model = dict(members=16, backbone=dict(model_name="efficientnet_b0.ra_in1k"))
baseline = dict(model=dict(members="_delete_"))
rivals = None
from_data = dict(epochs=64)
