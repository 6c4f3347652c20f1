"""RetinaNet on any timm backbone, taught by DINOv2, for a COCO, Pascal VOC or YOLO folder."""

_base_ = "./grid_retinanet_coco.py"

teachers = ["vit_small_patch14_dinov2.lvd142m"]
model = dict(bbox_head=dict(type="RetinaHead"))
_base_.model.bbox_head.pop("grid")
_base_.tune.pop("model")
rivals = dict(longer=dict(from_data=dict(epochs=38)))  # about the time that teaching takes
