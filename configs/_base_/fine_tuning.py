"""One pretrained timm model, fine-tuned as well as we know how: the baseline of its ensembles."""

_base_ = "./runtime.py"
job = "classification"

model = dict(
    type="TimmClassifier",
    name="resnet18.a1_in1k",
    pretrained=True,
    model_kwargs=dict(),
    label_smoothing=0.1,
    mixup=0.2,
    cutmix=0.0,  # with RandAugment, it lost on a small data set: docs/merging.md
    mix_probability=0.5,
)
ema = dict(span=0.25)
calibrate = True
baseline = dict(model=dict(ensemble=None))
tune = dict(optim_wrapper=dict(optimizer=dict(lr=4, weight_decay=10)))

train_dataloader = dict(
    batch_size=32,
    drop_last=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="ClassFolders",
        data_root=None,
        split="trainval",
        size=224,
        cache=False,
        interpolation="pretrained",
        # The keywords of timm's create_transform. RandAugment is auto_augment="rand-m6-mstd0.5".
        augment=dict(scale=(0.4, 1.0), color_jitter=None, auto_augment=None),
    ),
)
test_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="ClassFolders",
        data_root=None,
        split="test",
        size=224,
        crop_share="pretrained",
        interpolation="pretrained",
    ),
)
test_evaluator = dict(type="EnsembleAccuracy")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=42)
optim_wrapper = dict(
    type="OptimWrapper",
    clip_grad=dict(max_norm=5),
    optimizer=dict(type="AdamW", lr=5e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(custom_keys={"network.fc": dict(lr_mult=2)}),
)
# The rate stays high, so that the weights which are averaged differ.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=20),
    dict(
        type="LinearLR", start_factor=1, end_factor=0.5, by_epoch=True, convert_to_iter_based=True
    ),
]
