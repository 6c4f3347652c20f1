"""Run under torchrun: two ranks must match one process on the joined batch."""

import copy

import torch
import torch.distributed as dist
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper
from torch.nn.parallel import DistributedDataParallel

from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss


def step(embedder, loss, features, labels):
    loss(embedder(features), labels).backward()
    return [parameter.grad for parameter in (*embedder.parameters(), *loss.parameters())]


if __name__ == "__main__":
    torch.manual_seed(0)
    features, labels = torch.nn.functional.normalize(torch.randn(16, 8)), torch.arange(16) % 4
    embedder = BIEREmbedder(8, (3, 5))
    loss = BIERLoss(embedder, diversity="adversarial", diversity_weight=1.0)
    expected = step(*copy.deepcopy((embedder, loss)), features, labels)

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for parameter in loss.parameters():  # as if each rank had a seed of its own
        parameter.data += rank
    wrapped = DistributedDataParallel(embedder), DistributedLossWrapper(loss)
    actual = step(*wrapped, features.chunk(2)[rank], labels.chunk(2)[rank])
    torch.testing.assert_close(actual, expected)
    print("equal")
    dist.destroy_process_group()
