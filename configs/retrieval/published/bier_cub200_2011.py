"""CUB-200-2011, for a GPU: classes 1-100 train, 101-200 test."""

_base_ = "../../_base_/retrieval_full.py"

train_dataloader = dict(sampler=dict(images=6000), dataset=dict(layout="cub200_2011"))
test_dataloader = dict(dataset=dict(layout="cub200_2011"))
