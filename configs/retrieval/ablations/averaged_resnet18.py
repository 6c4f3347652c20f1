"""Boosted members at three depths of a shortened ResNet-18, trained three times and averaged."""

_base_ = "../../_base_/bier.py"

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
merge = dict(members=3, length=0.5, variations=[dict(ema=None)])
optim_wrapper = dict(
    optimizer=dict(lr=3e-4), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=1.0)))
)

baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None)
)
rivals = dict(
    longer=dict(merge=dict(members=1, length=2.0)),  # as long as all the members take
    untrained=dict(train_cfg=dict(max_epochs=0), ema=None),
)
