"""Cars-196, for a GPU: classes 1-98 train, 99-196 test."""

_base_ = "../../_base_/retrieval_full.py"

train_dataloader = dict(sampler=dict(images=24_000), dataset=dict(layout="cars196"))
test_dataloader = dict(dataset=dict(layout="cars196"))
