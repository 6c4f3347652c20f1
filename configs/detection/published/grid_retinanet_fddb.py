"""A light RetinaNet with grid loss, on FDDB: folds 1-8 train, 9-10 test."""

_base_ = ["../../_base_/retinanet.py", "../../_base_/boxes.py"]
metric = "tpr@0.1fppi"

model = dict(bbox_head=dict(grid=dict(weight=1.0, block_size=1, deep_supervision=False)))
train_cfg = dict(max_epochs=4)

train_dataloader = dict(dataset=dict(type="FDDBDataset"))
_base_.train_dataloader.dataset.pipeline[2].update(scale=(288, 288), ratio_range=(0.7, 1.1))
_base_.train_dataloader.dataset.pipeline[3].crop_size = (224, 224)
test_dataloader = dict(dataset=dict(type="FDDBDataset"))
_base_.test_dataloader.dataset.pipeline[2].meta_keys = (*_base_.meta_keys, "ellipses")
test_evaluator = dict(type="FDDBMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])

_steps = _base_.train_dataloader.dataset.pipeline
_erased = dict(dataset=dict(pipeline=[*_steps[:2], dict(type="RandomObjectErasing"), *_steps[2:]]))
rivals = dict(
    no_erasing=dict(model=dict(data_preprocessor=dict(batch_augments=None))),
    # These two erase a second time, in the pipeline.
    erasing=dict(train_dataloader=_erased),
    grid_and_erasing=dict(
        train_dataloader=_erased,
        model=dict(bbox_head=dict(type="GridRetinaHead", grid=model["bbox_head"]["grid"])),
    ),
)
del _steps, _erased
