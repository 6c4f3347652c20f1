"""The default recipe on a tiny new network: digits 0-4 train, and 5-9 test. Needs no data."""

_base_ = "./ensemble_resnet18.py"
demo_data = True
amp = False  # no faster for so small a network

model = dict(name="test_efficientnet", pretrained=False, dropped_blocks=0, embedding_size=96)
optim_wrapper = dict(optimizer=dict(lr=3e-3))  # the range test is for pretrained networks
train_dataloader = dict(dataset=dict(size=32, augment=dict(hflip=0.0)))
test_dataloader = dict(batch_size=128, dataset=dict(size=32))
calibrate = False  # five classes leave too few to hold out
auto_epochs = dict(passes=4, min_steps=150)
