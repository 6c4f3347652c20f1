"""RetinaNet with grid loss on WIDER FACE, from its official files. Needs a GPU."""

_base_ = ["../../_base_/retinanet.py", "../../_base_/boxes.py"]
metric = "average_precision"

model = dict(
    backbone=dict(num_stages=4, strides=(1, 2, 2, 2), dilations=(1,) * 4, out_indices=(0, 1, 2, 3)),
    neck=dict(in_channels=[64, 128, 256, 512], num_outs=6),
    bbox_head=dict(anchor_generator=dict(ratios=[1.25], strides=[4, 8, 16, 32, 64, 128])),
    test_cfg=dict(nms_pre=3000, score_thr=0.02, nms=dict(iou_threshold=0.4), max_per_img=1000),
)

train_dataloader = dict(num_workers=4, dataset=dict(type="WIDERFaceTextDataset"))
_base_.train_dataloader.dataset.pipeline[2].update(scale=(2048, 1024), ratio_range=(0.4, 1.5))
_base_.train_dataloader.dataset.pipeline[3].crop_size = (640, 640)
test_dataloader = dict(dataset=dict(type="WIDERFaceTextDataset"))
_base_.test_dataloader.dataset.pipeline[1].scale = (2048, 1024)
_base_.test_dataloader.dataset.pipeline[2].meta_keys = (*_base_.meta_keys, "instances")
test_evaluator = dict(type="WIDERFaceMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[])  # recall by occlusion level
train_cfg = dict(max_epochs=36)
