"""One of mmdet's own detectors, with members and a teacher, for mmdet's own train.py.

In a folder that holds data/coco: ensemble-plugins run mmdet::train.py examples/mmdet_config.py
"""

_base_ = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
custom_imports = dict(imports=["ensemble_plugins.detection"])

model = dict(
    type="TaughtDetector",
    student=dict(type="RetinaNet"),  # the rest of `model` still describes it
    members=16,
    teachers=["vit_small_patch14_dinov2.lvd142m"],
)

# With these keys, the teacher sees each image once, and not in every epoch.
meta_keys = ("img_path", "ori_shape", "img_shape", "homography_matrix", "instances")
_base_.train_dataloader.dataset.pipeline[-1].meta_keys = meta_keys
