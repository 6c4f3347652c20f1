"""Fine-tunes three members from a pretrained ResNet-18, and distils them into their average."""

_base_ = "../../_base_/fine_tuning.py"

# Lengths are shares of max_epochs: 8 epochs for each member and 10 for the student, which together
# take as long as the baseline's 42. Runs that short do better without mixup.
merge = dict(
    members=3,
    length=0.19,
    variations=[dict(model=dict(mixup=0.0))],
    distil=dict(
        length=0.24,
        temperature=4,
        label_weight=0.4,
        overrides=dict(model=dict(mixup=0.0), ema=dict(measure=False)),
    ),
)
