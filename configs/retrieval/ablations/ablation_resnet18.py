"""One run of boosted members beside its ingredients: `compare` shows which earns a gain."""

_base_ = "../../_base_/bier.py"

# A rival overrides the baseline, so it has the baseline's learning rates unless it names others.
rivals = dict(
    members_only=dict(model=dict(members=3, depths=1, loss=dict())),
    depths_only=dict(model=dict(depths=2), optim_wrapper=_base_.optim_wrapper),
    last_block_removed=dict(
        model=dict(
            model_kwargs=dict(layers=(2, 2, 2, 1), pretrained_strict=False), trained_blocks=1
        ),
        optim_wrapper=dict(
            optimizer=dict(lr=4e-4),
            paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=0.75))),
        ),
    ),
    earlier_stage=dict(
        model=dict(members=3, depths=["layer3.1", "layer4.0"], loss=dict()),
        optim_wrapper=_base_.optim_wrapper,
    ),
    no_boosting_or_diversity=dict(
        model=dict(members=3, loss=dict(weighting="none", diversity="none")),
        optim_wrapper=_base_.optim_wrapper,
    ),
)
