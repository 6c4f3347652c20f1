"""RetinaNet with grid loss on any timm backbone, for a COCO, Pascal VOC or YOLO folder."""

_base_ = ["../_base_/retinanet.py", "../_base_/boxes.py"]
metric = "coco/bbox_mAP"

# Each None is filled in from the training data, or in a test from the checkpoint.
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
        num_classes=None,
        anchor_generator=dict(octave_base_scale=None, ratios=None),
    ),
    test_cfg=dict(nms=dict(iou_threshold=0.5), nms_pre=None, max_per_img=None),
)

train_dataloader = dict(batch_size=4, dataset=dict(type="CocoFolderDataset"))
_base_.train_dataloader.dataset.pipeline[2].scale = None
_base_.train_dataloader.dataset.pipeline[3].crop_size = None
test_dataloader = dict(dataset=dict(type="CocoFolderDataset"))
_base_.test_dataloader.dataset.pipeline[1].scale = None
_base_.test_dataloader.dataset.pipeline[2].meta_keys = (*_base_.meta_keys, "instances")
test_evaluator = dict(type="CocoFolderMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])
train_cfg = dict(max_epochs=None)
