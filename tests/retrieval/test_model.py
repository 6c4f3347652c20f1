import pytest
import torch
from torch.utils.data import default_collate

from ensemble_plugins.retrieval import model as model_module
from ensemble_plugins.retrieval.components import ClassBalancedSampler, RetrievalImages


@pytest.fixture
def dataset(tmp_path, write_classes):
    return RetrievalImages(str(write_classes(tmp_path)), "trainval", size=32, cache=True)


@pytest.mark.parametrize(
    ("name", "limit", "cached"),
    [("resnet18", 1 << 20, True), ("resnet18", 100, False), ("densenet121", 1 << 20, False)],
)
def test_the_cache_never_changes_the_loss(dataset, monkeypatch, name, limit, cached):
    def loss():
        batch = model.data_preprocessor(default_collate([dataset[i] for i in range(12)]))
        return model(**batch, mode="loss")["loss"]

    monkeypatch.setattr(model_module, "_MAX_CACHE_BYTES", limit)
    base = {"type": "ProxyAnchorLoss"}
    model = model_module.TimmEmbedder(
        name, 2, 32, base, pretrained=False, trained_blocks=2, loss={}
    )
    model.keeps_statistics = True  # as with pretrained weights
    model.train()
    expected = loss()
    assert len(model.look_at(dataset)) == 12
    assert model.replays == cached
    torch.testing.assert_close(loss(), expected)


def test_the_sampler_gives_runs_of_different_images_of_one_class(dataset):
    order = torch.tensor(list(ClassBalancedSampler(dataset, per_class=3, images=30, seed=0)))
    for run in order.view(10, 3).tolist():
        assert (len(set(run)), len({dataset.labels[index] for index in run})) == (3, 1)
