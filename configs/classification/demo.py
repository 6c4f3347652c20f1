"""The default recipe on a tiny new network and 300 of scikit-learn's digits. Needs no data."""

_base_ = "./ensemble_resnet18.py"
demo_data = True
amp = False  # no faster for so small a network

model = dict(name="test_efficientnet", pretrained=False)
optim_wrapper = dict(optimizer=dict(lr=1e-2))  # the range test is for pretrained networks
train_dataloader = dict(dataset=dict(size=32, augment=dict(scale=(0.7, 1.0), hflip=0.0)))
test_dataloader = dict(dataset=dict(size=32))
auto_epochs = dict(min_steps=300)
