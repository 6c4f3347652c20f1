"""ensemble_gfl on MobileNetV4, scored on a quarter of the aquarium's 511 training photos.

The set's own 63 validation photos are too few to choose by.
"""

_base_ = "../../configs/detection/ensemble_gfl.py"
model = dict(backbone=dict(model_name="mobilenetv4_conv_small.e2400_r224_in1k"))
train_dataloader = dict(dataset=dict(indices=[n for n in range(511) if n % 4]))
test_dataloader = dict(dataset=dict(split="trainval", indices=list(range(0, 511, 4))))
