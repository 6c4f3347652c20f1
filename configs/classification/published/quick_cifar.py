"""CIFAR-10 Quick from scratch, on a schedule short enough for a CPU."""

_base_ = "../../_base_/classification.py"

model = dict(name="cifar_quick", ensemble=dict(window_layer="stages.2"))
optim_wrapper = dict(optimizer=dict(weight_decay=3e-3))

# Each at the best settings found for it on the validation split.
baseline = dict(optim_wrapper=dict(optimizer=dict(weight_decay=5e-3)))
rivals = dict(
    dropout=dict(
        model=dict(model_kwargs=dict(drop_rate=0.15)),
        optim_wrapper=dict(optimizer=dict(lr=0.04, weight_decay=2e-3)),
    ),
    label_smoothing=dict(
        model=dict(label_smoothing=0.1),
        optim_wrapper=dict(optimizer=dict(lr=0.04, weight_decay=2e-3)),
    ),
)
