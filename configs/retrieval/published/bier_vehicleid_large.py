"""VehicleID, for a GPU: tested on 2,400 vehicles, with one gallery image each."""

_base_ = "../../_base_/retrieval_full.py"

train_dataloader = dict(dataset=dict(layout="vehicleid_large"))
test_dataloader = dict(dataset=dict(layout="vehicleid_large"))
test_evaluator = dict(ks=(1, 5))
