"""RetinaNet with grid loss on any timm backbone, for a COCO, Pascal VOC or YOLO folder."""

_base_ = ["../_base_/retinanet.py", "../_base_/boxes.py"]
metric = "coco/bbox_mAP"

model = dict(
    backbone=dict(
        _delete_=True,
        type="TimmBackbone",
        model_name="resnet18.tv_in1k",
        pretrained=True,
        strides=(8, 16, 32),  # as the anchors have them
        frozen_stride=4,
    ),
    neck=dict(in_channels=None),  # read from the backbone
    bbox_head=dict(
        num_classes=None,  # counted in the data
        anchor_generator=dict(octave_base_scale=3, ratios=[0.5, 1.0, 2.0]),
    ),
    test_cfg=dict(nms=dict(iou_threshold=0.5), max_per_img=100),
)

train_dataloader = dict(batch_size=4, dataset=dict(type="CocoFolderDataset"))
test_dataloader = dict(dataset=dict(type="CocoFolderDataset"))
_base_.test_dataloader.dataset.pipeline[2].meta_keys = (*_base_.meta_keys, "instances")
test_evaluator = dict(type="CocoFolderMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])
train_cfg = dict(max_epochs=12)
