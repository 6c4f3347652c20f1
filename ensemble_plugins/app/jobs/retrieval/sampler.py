"""The sampler with which mmengine's Runner trains an embedding."""

from collections.abc import Iterator

import numpy as np
from mmengine.dist import get_rank, get_world_size
from mmengine.registry import DATA_SAMPLERS
from pytorch_metric_learning.utils.common_functions import get_labels_to_indices
from torch.utils.data import Sampler

from ensemble_plugins.app.engine.data.images import LabelledImages
from ensemble_plugins.core.checks import check_count

_MOST_UNLABELLED = 0.5


@DATA_SAMPLERS.register_module()
class ClassBalancedSampler(Sampler):
    """Yields ``images`` indices an epoch over all ranks, in runs of ``per_class`` of one class.

    PML's ``MPerClassSampler`` shuffles its own state, so a resumed run would differ, and it
    refuses a data set with fewer classes than a batch holds.
    """

    def __init__(self, dataset: LabelledImages, per_class: int, images: int, seed: int) -> None:
        check_count("per_class", per_class)
        check_count("images", images)
        groups = get_labels_to_indices(dataset.labels)
        self.unlabelled, self.groups = groups.pop(-1, ()), list(groups.values())
        self.unlabelled_share = min(_MOST_UNLABELLED, len(self.unlabelled) / len(dataset.labels))
        self.per_class, self.seed, self.epoch = per_class, seed, 0
        runs = -(-images // (per_class * get_world_size()))
        self.images = min(images, runs * per_class)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.images

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch, get_rank()])
        order: list[int] = []
        unlabelled = 0
        while len(order) < self.images:
            for group in random.permutation(len(self.groups)):
                order += random.permutation(self.groups[group])[: self.per_class].tolist()
                while self.unlabelled_share * len(order) > unlabelled:
                    order += random.choice(self.unlabelled, self.per_class).tolist()
                    unlabelled += self.per_class
        return iter(order[: self.images])
