"""Three averaged runs of boosted members on DINOv2's small ViT."""

_base_ = "./averaged_resnet18.py"

model = dict(name="vit_small_patch14_dinov2.lvd142m", pooling="stock")

# A self-supervised ViT forgets at a ResNet's rate. The new embedder keeps its own.
optim_wrapper = dict(
    optimizer=dict(lr=2e-5), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=15)))
)
