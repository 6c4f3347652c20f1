"""The recipe of grid_retinanet_coco, with FCOS's head."""

_base_ = "../_base_/grid_detector.py"

model = dict(
    type="FCOS",
    bbox_head=dict(
        type="GridFCOSHead",
        strides=[8, 16, 32],
        regress_ranges=((-1, 32), (32, 64), (64, 1e8)),
        center_sampling=True,
        centerness_on_reg=True,
        norm_on_bbox=True,
    ),
    train_cfg=None,
)
baseline = dict(model=dict(bbox_head=dict(type="FCOSHead")))
