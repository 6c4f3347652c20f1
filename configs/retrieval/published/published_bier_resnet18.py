"""BIER as published: one split layer, binomial deviance, and a whole backbone that trains."""

_base_ = "../../_base_/bier.py"

model = dict(
    trained_blocks=None,
    depths=1,
    pooling="stock",
    initialisation="diversify",
    base_loss=dict(type="BinomialDevianceLoss"),
    loss=dict(diversity="none"),
)
baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", initialisation="orthogonal", loss=None)
)

train_dataloader = dict(dataset=dict(augment="flip", cache=False))
train_cfg = dict(max_epochs=8)
optim_wrapper = dict(
    optimizer=dict(lr=1e-4), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=10)))
)
