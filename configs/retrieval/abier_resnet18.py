"""A-BIER against a single embedding, with binomial deviance on both sides."""

_base_ = "./bier_resnet18.py"

model = dict(base_loss=dict(type="BinomialDevianceLoss"))
