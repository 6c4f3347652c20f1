"""Boosted members at three depths of a shortened ResNet-18, or of any --model."""

_base_ = "../_base_/bier.py"

model = dict(trained_blocks=3, base_loss=dict(_delete_=True))
# Short runs of the single embedding pick these for both arms. One that `model` sets is not tried.
choose = dict(
    length=0.5,
    metric="map@r",  # which varies less between runs than Recall@1
    model=dict(
        dropped_blocks=[0, 1, 2, 3],
        pooling=["auto", "stock"],
        initialisation=["whiten", "orthogonal"],
        base_loss=[
            dict(type="MultiSimilarityLoss"),
            dict(type="BinomialDevianceLoss"),
            dict(type="SupConLoss"),
        ],
    ),
)
ema = dict(span=0.5)
calibrate = True
# On labelled images alone, teachers earn an embedding nothing.
teaching = dict(for_unlabelled=["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"])
optim_wrapper = dict(
    optimizer=dict(lr="auto"),
    paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=1.0), teacher_loss=dict(lr_mult=3))),
)
auto_lr = dict(most=3e-4, new_layers=3e-4)
train_cfg = dict(max_epochs="auto")
auto_epochs = dict(passes=6, min_steps=200, max_steps=20_000)

baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None)
)
rivals = dict(untrained=dict(train_cfg=dict(max_epochs=0), ema=None))
