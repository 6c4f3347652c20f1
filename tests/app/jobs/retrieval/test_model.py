from types import SimpleNamespace

import pytest
import timm
import torch
from mmengine.optim import OptimWrapper
from torch.utils.data import default_collate

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.retrieval import model as model_module
from ensemble_plugins.app.jobs.retrieval.dataset import RetrievalImages
from ensemble_plugins.app.jobs.retrieval.hooks import StartEmbedderHook
from ensemble_plugins.app.jobs.retrieval.job import RetrievalJob
from ensemble_plugins.app.jobs.retrieval.sampler import ClassBalancedSampler
from ensemble_plugins.retrieval.network.trunk import block_names

JOB = RetrievalJob()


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


def embedding_model(name="test_resnet", size=32, **settings):
    settings = {"pretrained": False, "freeze_statistics": True, "embedding_size": 24, **settings}
    return model_module.TimmEmbedder(name, 2, size, {"type": "MultiSimilarityLoss"}, **settings)


def step(model, dataset):
    return model(**model.data_preprocessor(default_collate(list(dataset))), mode="loss")


@pytest.mark.parametrize("kind", ["drop_rate", "drop_path_rate"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_only_the_statistics_are_frozen(dataset, name, kind):
    def losses():
        torch.manual_seed(1)
        return [step(model, dataset)["loss"].item() for _ in range(2)]

    model = embedding_model(name, model_kwargs={kind: 0.5}, trained_blocks=2)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.data.fill_(1)  # timm starts each residual branch at zero
    before = [buffer.clone() for buffer in model.buffers()]
    model.train()
    first, second = losses()
    assert first != second
    model.eval().look_at(dataset)
    assert model.train().replays
    assert losses() == pytest.approx([first, second], abs=1e-5)
    assert all(map(torch.equal, before, model.buffers()))


@pytest.mark.parametrize("name", ["test_vit", "mobilevit_xxs"])
def test_at_another_size_each_image_has_its_own_vector(name):
    network, images = (
        embedding_model(name, 64, trained_blocks=2).network(),
        torch.randn(3, 3, 64, 64),
    )
    torch.testing.assert_close(network(images), torch.cat([network(x[None]) for x in images]))


@pytest.mark.parametrize(("name", "last"), [("vgg11", "features.18"), ("inception_v3", "Mixed_7c")])
def test_a_network_without_numbered_blocks_has_depths_too(name, last):
    with torch.device("meta"):
        assert block_names(timm.create_model(name, num_classes=0))[-1] == last


@pytest.mark.parametrize(
    ("loaded", "kept"),
    [("trunk", [False] * 3), ("", [True] * 3), ("embedder.weights.1", [False, True, False])],
)
def test_the_embedder_is_started_unless_it_was_loaded(dataset, loaded, kept):
    weights, model = embedding_model().state_dict(), embedding_model()
    model.load_state_dict({k: v for k, v in weights.items() if k.startswith(loaded)}, strict=False)
    before = [weight.clone() for weight in model.embedder.weights]
    runner = SimpleNamespace(
        plain_model=model,
        _has_loaded=True,
        optim_wrapper=OptimWrapper(torch.optim.SGD(model.parameters())),
        train_dataloader=SimpleNamespace(dataset=dataset),
    )
    StartEmbedderHook().before_train(runner)
    assert list(map(torch.equal, before, model.embedder.weights)) == kept


@pytest.mark.parametrize("taught_first", [True, False])
@pytest.mark.parametrize("kin", [True, False])
def test_a_student_learns_from_its_cache_only_if_the_teachers_share_it(dataset, kin, taught_first):
    student, *teachers = (embedding_model(trained_blocks=2) for _ in range(3))
    if kin:
        for teacher in teachers:
            teacher.trunk.load_state_dict(student.trunk.state_dict())
    else:
        teachers[1] = embedding_model(preprocessing={"mean": (0.1, 0.9, 0.3)}, embedding_size=12)
    pixels = default_collate(list(dataset))["inputs"]
    ours, *theirs = (m.network()(m.data_preprocessor.scale(pixels)) for m in (student, *teachers))
    errors = (ours @ ours.T - sum(vectors @ vectors.T for vectors in theirs) / 2).square()
    names = list(student.state_dict())

    calls = [lambda: JOB.teach(student, teachers, weight=2.0), lambda: student.look_at(dataset)]
    for call in calls if taught_first else reversed(calls):
        call()
    loss = step(student.train(), dataset)["loss"]
    assert (student.replays, list(student.state_dict())) == (kin, names)
    assert loss.item() == pytest.approx(2 * errors.sum().item() / (12 * 11), rel=1e-2)
    loss.backward()
    assert student.embedder.weights[0].grad.any()
    assert all(p.grad is None for teacher in teachers for p in teacher.parameters())


def test_the_true_ensemble_has_the_mean_of_its_members_cosines(model, dataset):
    members = [JOB.load_model(Checkpoint.read(model)), embedding_model().eval()]
    outputs = [member.test_step(default_collate(list(dataset))) for member in members]
    joined, *apart = (
        torch.stack([sample["vector"] for sample in output])
        for output in (JOB.combine(outputs), *outputs)
    )
    torch.testing.assert_close(joined @ joined.T, sum(v @ v.T for v in apart) / 2)
    assert JOB.combine(outputs)[0]["sizes"] == (96, 24)
