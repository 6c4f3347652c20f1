"""The default recipe beside its ingredients, each alone: `compare` shows which earns the gain."""

_base_ = "./bier_resnet18.py"

# Arms that read an earlier block have the ensemble's learning rates; the other has the baseline's.
rivals = dict(
    members_only=dict(model=dict(members=3, depths=1, loss=dict())),
    depths_only=dict(model=dict(depths=3), optim_wrapper=_base_.optim_wrapper),
    last_block_removed=dict(
        model=dict(
            model_kwargs=dict(layers=(2, 2, 2, 1), pretrained_strict=False), trained_blocks=1
        ),
        optim_wrapper=_base_.optim_wrapper,
    ),
    no_boosting_or_diversity=dict(
        model=dict(members=3, loss=dict(weighting="none", diversity="none")),
        optim_wrapper=_base_.optim_wrapper,
    ),
)
