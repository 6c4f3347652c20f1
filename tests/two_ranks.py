"""Run under torchrun: two ranks must match one process on the joined batch."""

import copy

import torch
import torch.distributed as dist
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper
from torch.nn.parallel import DistributedDataParallel

from ensemble_plugins.classification.components import TimmClassifier
from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss
from ensemble_plugins.retrieval.model import TimmEmbedder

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


def runners_model(model):
    model.eval().double()  # frozen batch norm
    for name, parameter in model.named_parameters():
        if name.endswith("bn2.weight"):  # zero at first, which would silence its block
            parameter.data += 1
    # The halves differ in scale, so that a statistic of one rank is not that of both.
    images = (torch.randn(16, 3, 32, 32) * torch.linspace(1, 9, 16)[:, None, None, None]).double()
    alone, facts = copy.deepcopy(model), {"label": LABELS, "index": torch.arange(16)}
    yield gradients(alone(images, facts, mode="loss")["loss"], alone)
    wrapped, facts = DistributedDataParallel(model), {k: own(v) for k, v in facts.items()}
    yield gradients(wrapped(own(images), facts, mode="loss")["loss"], model)


def classifier(**settings):
    return runners_model(TimmClassifier("test_resnet", 4, ensemble=settings))


def embedder(base_loss, loss):
    options = {"pretrained": False, "embedding_size": 24, "loss": loss}
    return runners_model(TimmEmbedder("test_resnet", 4, 32, {"type": base_loss}, **options))


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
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
    print("equal")
    dist.destroy_process_group()
