"""Run under torchrun: two ranks must match one process on the joined batch."""

import copy

import timm
import torch
import torch.distributed as dist
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper
from torch.nn.parallel import DistributedDataParallel

from ensemble_plugins.app.jobs.classification.model import TimmClassifier
from ensemble_plugins.app.jobs.retrieval.model import TimmEmbedder
from ensemble_plugins.classification import EnsembleTask, wrap
from ensemble_plugins.classification.ensemble.settings import DEFAULT_DIVERSITY_WEIGHTS, OBJECTIVES
from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss, SplitHeadLoss

LABELS = torch.arange(16) % 4


def gradients(loss, *modules):
    loss.backward()
    return [parameter.grad for module in modules for parameter in module.parameters()]


def own(rows):
    return rows.chunk(2)[dist.get_rank()]


def pmls_wrapper():
    features, embedder = torch.nn.functional.normalize(torch.randn(16, 8)), BIEREmbedder(8, (3, 5))
    loss = BIERLoss(embedder, diversity="adversarial", diversity_weight=1.0)
    alone = copy.deepcopy((embedder, loss))
    yield gradients(alone[1](alone[0](features), LABELS), *alone)
    for parameter in loss.parameters():  # as if each rank had a seed of its own
        parameter.data += dist.get_rank()
    wrapped = DistributedDataParallel(embedder), DistributedLossWrapper(loss)
    yield gradients(wrapped[1](wrapped[0](own(features)), own(LABELS)), *wrapped)


def prepared(model):
    """Return images for a model, which is put in double precision with its batch norm frozen."""
    model.eval().double()
    for name, parameter in model.named_parameters():
        if name.endswith("bn2.weight"):  # zero at first, which would silence its block
            parameter.data += 1
    # The halves differ in scale, so that a statistic of one rank is not that of both.
    return (torch.randn(16, 3, 32, 32) * torch.linspace(1, 9, 16)[:, None, None, None]).double()


def two_steps(task, *batch):
    """Return the second step's gradients. DDP reports a missed parameter only then."""
    optimizer = torch.optim.SGD(task.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        found = gradients(task(*batch)["loss"], task)
        optimizer.step()
    return found


def timms_task(settings, ddp, checkpointed=False):
    stock = timm.create_model("test_resnet", num_classes=4, channels=(8,) * 4, stem_width=8)
    model = wrap(stock, 3, **settings)
    batch = prepared(model), LABELS, torch.arange(16)
    if "bagging" in settings:  # a rank's mean is over its draws, so both must get as many
        batch = (*batch[:2], torch.arange(16) % 8)
    model.training = True  # for the windows, and not for its layers
    yield two_steps(EnsembleTask(copy.deepcopy(model)), *batch)
    if checkpointed:
        model.set_grad_checkpointing()
    yield two_steps(EnsembleTask(model).prepare_distributed(**ddp), *map(own, batch))


def task_cases():
    choices = [
        {"diversity": name, "diversity_layers": "layer3"} for name in DEFAULT_DIVERSITY_WEIGHTS
    ]
    choices += [{"objective": name} for name in OBJECTIVES]
    choices += [{"objective": name, "branch_after": "layer3"} for name in OBJECTIVES]
    # A window this wide is the whole map, so the ranks' random draws do not matter.
    choices += [{"window_layer": "layer2", "window_side": 0.99}, {"bagging": True}]
    choices += [{"supervised_layers": "layer2"}]
    cases = {}
    for settings in choices:
        for ddp in ({}, {"find_unused_parameters": True}):
            cases[f"task {settings} {ddp}"] = timms_task(settings, ddp)
    settings = {"objective": "distillation", "diversity": "adversarial", "branch_after": "layer2"}
    for ddp in ({"static_graph": True}, {"find_unused_parameters": True}):
        cases[f"checkpointed task {ddp}"] = timms_task(settings, ddp, checkpointed=True)
    return cases


def runners_model(model):
    images = prepared(model)
    alone, facts = copy.deepcopy(model), {"label": LABELS, "index": torch.arange(16)}
    yield gradients(alone(images, facts, mode="loss")["loss"], alone)
    wrapped, facts = DistributedDataParallel(model), {k: own(v) for k, v in facts.items()}
    yield gradients(wrapped(own(images), facts, mode="loss")["loss"], model)


def classifier(**settings):
    return runners_model(TimmClassifier("test_resnet", 4, ensemble=settings))


def embedder(base_loss, loss):
    options = {"pretrained": False, "embedding_size": 24, "loss": loss}
    return runners_model(TimmEmbedder("test_resnet", 4, 32, {"type": base_loss}, **options))


def taught_ranks_stay_alike():
    """Each rank centres its own batch. One has no labels here, and the teacher fades."""
    teachers = [timm.create_model("test_convnext")]
    model = wrap(
        timm.create_model("test_resnet", num_classes=4), teachers=teachers, teacher_steps=1
    )
    labels = LABELS.masked_fill(torch.arange(16) >= 8, -1)
    two_steps(
        EnsembleTask(model).prepare_distributed(), own(torch.randn(16, 3, 32, 32)), own(labels)
    )
    weights = [None, None]
    dist.all_gather_object(weights, [*model.parameters()])
    torch.testing.assert_close(*weights)


def ranks_with_their_own_seeds_draw_alike():
    features, labels = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)), LABELS[:4]
    torch.manual_seed(0)
    task, loss = (
        EnsembleTask(wrap(torch.nn.Sequential(torch.nn.Linear(256, 4)))),
        SplitHeadLoss(4, 256),
    )
    task.prepare_distributed()
    torch.manual_seed(dist.get_rank())
    values = [None, None]
    dist.all_gather_object(
        values, [task(features, labels)["loss"].item(), loss(features, labels).item()]
    )
    assert values[0] == values[1]


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
        **task_cases(),
        "pml": pmls_wrapper(),
        "activation": classifier(diversity_layers="layer3"),
        "adversarial": classifier(diversity="adversarial"),
        "distillation": classifier(objective="distillation", branch_after="layer3"),
        "single": embedder("MultiSimilarityLoss", None),
        "bier": embedder("MultiSimilarityLoss", {"diversity": "adversarial"}),
        "proxies": embedder("ProxyAnchorLoss", {}),
    }
    expected = {name: next(case) for name, case in cases.items()}
    dist.init_process_group("gloo")
    for name, case in cases.items():
        torch.testing.assert_close(next(case), expected[name], msg=f"{name}: {{}}".format)
    taught_ranks_stay_alike()
    ranks_with_their_own_seeds_draw_alike()
    print("equal")
    dist.destroy_process_group()
