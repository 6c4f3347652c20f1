"""For the public retrieval sets: the whole backbone trains, with augmentation. Meant for a GPU."""

_base_ = "./bier.py"

model = dict(name="resnet50.a1_in1k", trained_blocks=None)
baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None)
)

train_dataloader = dict(
    batch_size=120,
    sampler=dict(images=60_000),
    dataset=dict(augment="crop", cache=False),
)
test_dataloader = dict(dataset=dict(crop_share=0.875, crop_mode="center"))
train_cfg = dict(max_epochs=10)
optim_wrapper = dict(
    optimizer=dict(lr=3e-5), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=10)))
)
