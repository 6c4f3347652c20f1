"""A-BIER against a single embedding, with binomial deviance on both sides."""

_base_ = "../../_base_/bier.py"

model = dict(base_loss=dict(type="BinomialDevianceLoss"), depths=["layer3.1", "layer4.0"])
baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None)
)
