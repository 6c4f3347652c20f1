"""The default detector with members, which `compare` judges against the same without them."""

_base_ = "./gfl.py"

model = dict(members=16)
baseline = dict(_delete_=True, model=dict(members="_delete_"))
