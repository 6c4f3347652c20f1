"""The default: members drawn anew train ResNet-18 or any --model, which is then whitened."""

_base_ = "../_base_/bier.py"

model = dict(
    _delete_=True,
    type="TimmEmbedder",
    name="resnet18.a1_in1k",
    model_kwargs=dict(),
    freeze_statistics=False,
    depths=3,
    embedding_size=512,
    members=1,  # of the embedder, which is fitted after training
    split_head=dict(members="auto"),
)
# The untrained backbone, whitened, shows how many of its last blocks are better left out.
choose = dict(length=0, metric="map@r", model=dict(dropped_blocks=[0, 1, 2]))
calibrate = True
ema = dict(span=0.25)
teaching = dict(for_unlabelled=["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"])

# A plain classifier on the last layer, whitened in the same way.
baseline = dict(_delete_=True, model=dict(depths=1, split_head=dict(members=1)))
tune = dict(_delete_=True, optim_wrapper=dict(optimizer=dict(lr=4, weight_decay=10)))

train_dataloader = dict(
    batch_size=32,
    sampler=dict(per_class=2, images=1600),
    dataset=dict(cache=False, augment=dict(scale=(0.7, 1.0), color_jitter=None)),
)
train_cfg = dict(max_epochs="auto")
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr="auto", weight_decay=0.05, fused=True),
    paramwise_cfg=dict(
        _delete_=True, custom_keys=dict(criterion=dict(lr_mult=2), teacher_loss=dict(lr_mult=2))
    ),
    clip_grad=dict(max_norm=5),
)
auto_lr = dict(factor=1.75)
auto_epochs = dict(passes=12)  # more suit the training classes better, and new ones worse
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=20),
    dict(
        type="LinearLR", start_factor=1, end_factor=0.5, by_epoch=True, convert_to_iter_based=True
    ),
]
