"""What the classification configs share: 32-pixel images, trained from scratch."""

_base_ = "./runtime.py"
job = "classification"

model = dict(type="TimmClassifier", ensemble=dict(members=4), model_kwargs=dict())
baseline = dict(model=dict(ensemble=None))
tune = dict(
    optim_wrapper=dict(optimizer=dict(lr=4, weight_decay=10)),
    model=dict(ensemble=dict(diversity_weight=(0.03, 3))),
)

train_dataloader = dict(
    batch_size=64,
    drop_last=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="ClassFolders", data_root=None, split="trainval", size=32, cache=True),
)
test_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="ClassFolders", data_root=None, split="test", size=32),
)
test_evaluator = dict(type="EnsembleAccuracy")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=15)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=0.02, momentum=0.9, nesterov=True, weight_decay=5e-4),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=True, end=1, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", by_epoch=True, convert_to_iter_based=True),
]
