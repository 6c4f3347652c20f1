"""In-Shop Clothes, for a GPU: queries against a separate gallery."""

_base_ = "../../_base_/retrieval_full.py"

train_dataloader = dict(dataset=dict(layout="in_shop"))
test_dataloader = dict(dataset=dict(layout="in_shop"))
test_evaluator = dict(ks=(1, 10, 20, 30, 40, 50))
