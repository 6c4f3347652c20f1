"""grid_retinanet_coco with anchors that do not follow the data."""

_base_ = "../../configs/detection/grid_retinanet_coco.py"
model = dict(bbox_head=dict(anchor_generator=dict(octave_base_scale=3, ratios=[0.5, 1.0, 2.0])))
