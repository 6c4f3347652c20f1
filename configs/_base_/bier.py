"""One run of three boosted members on a pretrained ResNet-18, for a folder per class."""

_base_ = "./runtime.py"
job = "retrieval"

model = dict(
    type="TimmEmbedder",
    name="resnet18.a1_in1k",
    model_kwargs=dict(),
    trained_blocks=2,
    embedding_size=512,
    members=3,
    base_loss=dict(type="MultiSimilarityLoss"),
    loss=dict(),  # the keywords of BIERLoss
)
# One embedding of the last layer, at its own best learning rate.
baseline = dict(
    model=dict(members=1, sizes="_delete_", depths="_delete_", loss=None),
    optim_wrapper=dict(
        optimizer=dict(lr=1e-4), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=3)))
    ),
)
tune = dict(
    optim_wrapper=dict(
        optimizer=dict(lr=4), paramwise_cfg=dict(custom_keys=dict(embedder=dict(lr_mult=4)))
    )
)

train_dataloader = dict(
    batch_size=60,
    sampler=dict(type="ClassBalancedSampler", per_class=5, images=3000),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="RetrievalImages", data_root=None, split="trainval", size=224, cache=True),
)
test_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="RetrievalImages", data_root=None, split="test", size=224),
)
test_evaluator = dict(type="RetrievalMetric")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=4)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="Adam", lr=2e-4, fused=True),
    paramwise_cfg=dict(
        custom_keys={"embedder": dict(lr_mult=1.5), "proxies": dict(lr_mult=100)},
    ),
)
