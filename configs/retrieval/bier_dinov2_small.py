"""Three boosted members on DINOv2's small ViT, for a folder per class. Not measured yet."""

_base_ = "./bier_resnet18.py"

model = dict(name="vit_small_patch14_dinov2.lvd142m")

# A self-supervised ViT forgets at a ResNet's rate. The new embedder keeps about its own.
optim_wrapper = dict(
    optimizer=dict(lr=2e-5), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=15)))
)
baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None)
)
