"""ATSS on any timm backbone, taught by DINOv2, for a COCO, Pascal VOC or YOLO folder."""

_base_ = "../_base_/atss.py"

teachers = ["vit_small_patch14_dinov2.lvd142m"]
rivals = dict(longer=dict(from_data=dict(epochs=28)))  # about the time that teaching takes
