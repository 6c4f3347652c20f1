"""VehicleID, for a GPU: tested on 1,600 vehicles, with one gallery image each."""

_base_ = "../../_base_/retrieval_full.py"

train_dataloader = dict(dataset=dict(layout="vehicleid_medium"))
test_dataloader = dict(dataset=dict(layout="vehicleid_medium"))
test_evaluator = dict(ks=(1, 5))
