"""Stanford Online Products, for a GPU."""

_base_ = "../../_base_/retrieval_full.py"

train_dataloader = dict(sampler=dict(per_class=2), dataset=dict(layout="online_products"))
test_dataloader = dict(dataset=dict(layout="online_products"))
test_evaluator = dict(ks=(1, 10, 100, 1000))
