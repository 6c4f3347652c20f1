"""ensemble_atss on MobileNetV4, scored on a quarter of the aquarium's 511 training photos.

The set's own 63 validation photos are too few to choose by.
"""

# mypy: disable-error-code="attr-defined"
_base_ = "../../configs/detection/ensemble_atss.py"
model = dict(backbone=dict(model_name="mobilenetv4_conv_small.e2400_r224_in1k"))
train_dataloader = dict(dataset=dict(indices=[n for n in range(511) if n % 4]))
test_dataloader = dict(dataset=dict(split="trainval", indices=list(range(0, 511, 4))))

# The arm `lighter` lacks these three, as the shipped configs do.
optim_wrapper = dict(optimizer=dict(weight_decay=0.2))
_base_.train_dataloader.dataset.pipeline[2].ratio_range = (0.6, 1.4)
_base_.train_dataloader.dataset.pipeline.insert(4, dict(type="YOLOXHSVRandomAug"))

_lighter = [dict(s) for s in _base_.train_dataloader.dataset.pipeline if "HSV" not in s["type"]]
_lighter[2]["ratio_range"] = (0.7, 1.2)
rivals = dict(
    lighter=dict(
        model=dict(test_cfg=dict(score_thr=0.02)),
        optim_wrapper=dict(optimizer=dict(weight_decay=0.01)),
        train_dataloader=dict(dataset=dict(pipeline=_lighter)),
    )
)
