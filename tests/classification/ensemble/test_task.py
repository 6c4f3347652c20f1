import copy

import pytest
import timm
import timm.task
import torch
import torch.nn.functional as F
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy

from ensemble_plugins.classification import EnsembleTask, extract_branch, member_outputs
from ensemble_plugins.classification.ensemble.settings import DEFAULT_DIVERSITY_WEIGHTS, OBJECTIVES
from ensemble_plugins.classification.host.substitution import substitute_tasks

LABELS = torch.arange(8) % 3
DIVERSITIES = [name for name in DEFAULT_DIVERSITY_WEIGHTS if name != "none"]


def create(**settings):
    torch.manual_seed(0)
    return timm.create_model("ensemble_test_resnet", num_classes=3, **{"members": 4, **settings})


@pytest.fixture
def images():
    return torch.randn(8, 3, 32, 32)


def stem_gradient(model, images, task=EnsembleTask):
    loss = task(model)(images, LABELS)["loss"]
    return torch.autograd.grad(loss, next(model.parameters()))[0]


def test_one_member_is_the_stock_task(images):
    model = create(members=1)
    expected = F.cross_entropy(member_outputs(model, images).logits, LABELS)
    torch.testing.assert_close(EnsembleTask(model)(images, LABELS)["loss"], expected)


@pytest.mark.parametrize("diversity", DIVERSITIES)
def test_each_diversity_loss_reaches_the_gradients_from_each_layer(images, diversity):
    settings = {"diversity": diversity, "diversity_weight": 100.0}
    models = (
        create(diversity="none"),
        create(**settings),
        create(**settings, diversity_layers="layer3"),
    )
    none, last, both = (stem_gradient(model, images) for model in models)
    assert not torch.allclose(none, last)
    assert not torch.allclose(last, both)


def test_member_classifiers_on_an_earlier_layer_reach_the_gradients(images):
    plain, supervised = create(), create(supervised_layers="layer2")
    assert not torch.allclose(stem_gradient(plain, images), stem_gradient(supervised, images))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("diversity", DIVERSITIES)
@pytest.mark.parametrize("branch_after", [None, "layer2"])
def test_every_parameter_gets_a_finite_gradient(images, objective, diversity, branch_after):
    layers = {"diversity_layers": ["layer3"], "branch_after": branch_after}
    model = create(objective=objective, diversity=diversity, **layers)
    EnsembleTask(model)(images, LABELS)["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_default_strength_does_not_depend_on_the_scale_of_the_features(images):
    model = timm.create_model("ensemble_cifar_quick", num_classes=3, width=0.25, members=4)
    scaled = copy.deepcopy(model)
    with torch.no_grad():
        model.fc.weight *= 10
        scaled.neck[2][0].weight *= 10
    losses = [EnsembleTask(m)(images, LABELS) for m in (model, scaled)]
    torch.testing.assert_close(losses[0]["loss"], losses[1]["loss"])
    torch.testing.assert_close(1e4 * losses[0]["diversity"], losses[1]["diversity"])


def test_the_raw_form_is_the_published_sum(images):
    model = create(
        members=2, diversity_scaling="raw", diversity_weight=0.1, ensemble_weight=2
    ).eval()
    a, b = model.forward_head(model.forward_features(images), pre_logits=True).chunk(2, 1)
    members = member_outputs(model, images).members
    expected = 2 * F.cross_entropy(members.mean(0), LABELS)
    expected += sum(F.cross_entropy(member, LABELS) for member in members) / 2
    expected += 0.1 * (a.square().sum(1) * b.square().sum(1)).mean()
    torch.testing.assert_close(EnsembleTask(model)(images, LABELS)["loss"], expected)


def distillation_by_image(members, hidden, gate, temperature):
    """On-the-fly distillation as published, a sum over members, one image at a time."""
    total = 0
    for image, label in enumerate(LABELS):
        votes = (gate.weight @ hidden[image].detach() + gate.bias).exp()
        own = [logits[image] for logits in members]
        teacher = sum(vote * logits for vote, logits in zip(votes, own, strict=True)) / votes.sum()
        soft = torch.distributions.Categorical(logits=teacher.detach() / temperature)
        total += teacher.logsumexp(0) - teacher[label]
        for logits in own:
            student = torch.distributions.Categorical(logits=logits / temperature)
            total += logits.logsumexp(0) - logits[label]
            total += temperature**2 * torch.distributions.kl_divergence(soft, student)
    return total / len(LABELS)


def distilling(**settings):
    model = create(members=3, objective="distillation", diversity="none", temperature=2, **settings)
    for parameter in model.double().eval().parameters():  # so that the members disagree
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def test_a_treenets_distillation_loss_and_gradients_are_the_published_ones(images):
    model, images = distilling(branch_after="layer3"), images.double()
    networks = [extract_branch(model, index) for index in range(3)]
    gate = copy.deepcopy(model.ensemble.gate)
    hidden = networks[0].forward_head(networks[0].forward_features(images), pre_logits=True)
    expected = distillation_by_image([network(images) for network in networks], hidden, gate, 2)
    actual = EnsembleTask(model)(images, LABELS)["loss"]
    torch.testing.assert_close(actual, expected)

    (actual + expected).backward()
    torch.testing.assert_close(model.ensemble.gate.weight.grad, gate.weight.grad)
    shared = sum(network.conv1[0].weight.grad for network in networks)
    torch.testing.assert_close(model.conv1[0].weight.grad, shared)
    for branch, network in zip([model, *model.ensemble.branches], networks, strict=True):
        torch.testing.assert_close(
            branch.layer4[0].conv1.weight.grad, network.layer4[0].conv1.weight.grad
        )


def test_a_split_layers_distillation_loss_is_the_published_one_for_each_member(images):
    model, images = distilling(), images.double()
    hidden = model.forward_head(model.forward_features(images), pre_logits=True)
    parts = zip(hidden.chunk(3, 1), model.fc.weight.chunk(3, 1), strict=True)
    members = [3 * x @ w.T + model.fc.bias for x, w in parts]
    expected = distillation_by_image(members, hidden, model.ensemble.gate, 2) / 3
    actual = EnsembleTask(model)(images, LABELS)["loss"]
    torch.testing.assert_close(actual, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (actual, expected)))


@pytest.mark.parametrize(
    ("criterion", "targets"),
    [
        (LabelSmoothingCrossEntropy(), LABELS),
        (SoftTargetCrossEntropy(), torch.arange(24.0).view(8, 3).cos().softmax(1)),
        (BinaryCrossEntropy(), LABELS),
        (torch.nn.BCEWithLogitsLoss(), torch.arange(24.0).view(8, 3) % 2),
    ],
    ids=["smoothing", "mixup", "bce", "multi-label"],
)
def test_the_criterion_applies_to_each_member(images, criterion, targets):
    model = create(diversity="none")
    expected = sum(criterion(m, targets) for m in member_outputs(model, images).members) / 4
    torch.testing.assert_close(EnsembleTask(model, criterion)(images, targets)["loss"], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("diversity", DIVERSITIES)
def test_autocast_with_large_logits_stays_close_to_float32(images, dtype, diversity):
    model = create(diversity=diversity).eval()
    model.fc.bias.data = torch.tensor([30.0, -30.0, 0.0])
    expected = EnsembleTask(model)(images, LABELS)["loss"]
    with torch.autocast("cpu", dtype):
        actual = EnsembleTask(model)(images, LABELS)["loss"]
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)


def test_bagging_needs_to_know_the_images(images):
    task = EnsembleTask(create(bagging=True))
    with pytest.raises(ValueError, match="sample_ids"):
        task(images, LABELS)
    first, again, other = (task(images, LABELS, torch.arange(8) + i)["loss"] for i in (0, 0, 8))
    assert first == again != other


def test_training_without_the_task_warns(images):
    with pytest.warns(UserWarning, match="WITHOUT its member and diversity losses"):
        create()(images)


def test_a_checkpoint_is_stock_and_restores_the_regressors():
    task, resumed = (EnsembleTask(create(diversity="adversarial")) for _ in range(2))
    for parameter in task.parameters():
        parameter.data += 1
    state = task.get_checkpoint_state()
    timm.create_model("test_resnet", num_classes=3).load_state_dict(state["state_dict"])
    resumed.load_checkpoint_state(state["state_dict"], state["task_state"])
    torch.testing.assert_close(resumed.state_dict(), task.state_dict())


@pytest.mark.filterwarnings("ignore:This ensemble is being trained")
def test_the_substitution_gives_an_ensemble_our_loss_and_leaves_other_models(images, monkeypatch):
    stock_task = timm.task.ClassificationTask
    for name in ("ClassificationTask", "MultiLabelClassificationTask"):
        monkeypatch.setattr(timm.task, name, getattr(timm.task, name))  # restored afterwards
    substitute_tasks()
    gradients = [
        stem_gradient(create(), images, task)
        for task in (timm.task.ClassificationTask, EnsembleTask, stock_task)
    ]
    assert torch.equal(gradients[0], gradients[1])
    assert not torch.allclose(gradients[0], gradients[2])
    assert type(timm.task.ClassificationTask(timm.create_model("test_resnet"))) is stock_task
