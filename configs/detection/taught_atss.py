"""ATSS on any timm backbone, taught by DINOv2, for a COCO, Pascal VOC or YOLO folder."""

_base_ = "./grid_atss_coco.py"

teachers = ["vit_small_patch14_dinov2.lvd142m"]
model = dict(
    data_preprocessor=dict(batch_augments=None),  # random erasing costs mAP in a run this short
    backbone=dict(norm_eval=False),  # with its batch norm frozen, a backbone needs a lower rate
    # A backbone's maps differ in scale, and without a norm the largest drowns the others.
    neck=dict(norm_cfg=dict(type="GN", num_groups=8)),
    # The smallest anchor is 24 px, the size that the input's scale gives to the smallest class.
    bbox_head=dict(type="ATSSHead", anchor_generator=dict(scales=[3])),
)
_base_.model.bbox_head.pop("grid")
_base_.tune.pop("model")
optim_wrapper = dict(
    optimizer=dict(lr=5e-4), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.8)))
)
rivals = dict(longer=dict(from_data=dict(epochs=28)))  # about the time that teaching takes
