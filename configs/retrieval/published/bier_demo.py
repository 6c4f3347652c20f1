"""BIER on scikit-learn's handwritten digits 0-4, which searches 5-9. Needs no data."""

_base_ = "../../_base_/bier.py"
demo_data = True

model = dict(name="test_resnet", pretrained=False, trained_blocks=None, embedding_size=96)
baseline = dict(
    _delete_=True, model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None)
)

train_dataloader = dict(batch_size=25, sampler=dict(images=500), dataset=dict(size=32))
test_dataloader = dict(batch_size=128, dataset=dict(size=32))
