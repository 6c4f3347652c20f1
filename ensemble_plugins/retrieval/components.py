"""The data set, sampler and metric with which mmengine's Runner trains an embedding."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.dist import get_rank
from mmengine.evaluator import BaseMetric
from mmengine.registry import DATA_SAMPLERS, DATASETS, METRICS
from pytorch_metric_learning.utils.common_functions import get_labels_to_indices
from torch.utils.data import Sampler

from ensemble_plugins.core.checks import check_choice, check_count, check_counts
from ensemble_plugins.engine.data import SPLITS, LabelledImages
from ensemble_plugins.io.images import require_images
from ensemble_plugins.io.labelled import class_names
from ensemble_plugins.retrieval.data.public_sets import LAYOUTS, read_layout, split_classes
from ensemble_plugins.retrieval.search.evaluation import evaluate

_TRAINING_SHARE = 0.8
_SHOWN = 5


@DATASETS.register_module()
class RetrievalImages(LabelledImages):
    """One split of a data set. The last fifth of the training classes is for validation."""

    def __init__(
        self, data_root: str, split: str, layout: str = "folders", **image_options: Any
    ) -> None:
        check_choice("split", split, SPLITS)
        check_choice("layout", layout, LAYOUTS)
        training, test = read_layout(layout, Path(data_root))
        parts = training, *split_classes(training, _TRAINING_SHARE), test
        samples = parts[SPLITS.index(split)]
        require_images((sample.path for sample in samples), Path(data_root))
        classes = class_names(samples)
        if len(classes) < 2 or len(classes) == len(samples):
            raise ValueError(
                f"the {split} split of {data_root} has {len(classes)} classes in {len(samples)} "
                "images, and needs two classes and two images of one: add more. Half of the "
                "classes are kept for testing, and a fifth of the rest for validation"
            )
        super().__init__(samples, classes, **image_options)


@DATA_SAMPLERS.register_module()
class ClassBalancedSampler(Sampler):
    """Yields ``images`` indices an epoch, in runs of ``per_class`` from one class.

    PML's ``MPerClassSampler`` shuffles its own state, so a resumed run would differ, and it
    refuses a data set with fewer classes than a batch holds.
    """

    def __init__(self, dataset: LabelledImages, per_class: int, images: int, seed: int) -> None:
        check_count("per_class", per_class)
        check_count("images", images)
        self.groups = list(get_labels_to_indices(dataset.labels).values())
        self.per_class, self.images, self.seed, self.epoch = per_class, images, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.images

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch, get_rank()])
        order: list[int] = []
        while len(order) < self.images:
            for group in random.permutation(len(self.groups)):
                order += random.permutation(self.groups[group])[: self.per_class].tolist()
        return iter(order[: self.images])


@METRICS.register_module()
class RetrievalMetric(BaseMetric):
    """All that ``evaluate`` returns."""

    def __init__(self, ks: Sequence[int] = (1, 2, 4, 8)) -> None:
        super().__init__()
        check_counts("ks", ks)
        self.ks = ks

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        facts = [data_batch["data_samples"][key] for key in ("label", "query", "gallery", "path")]
        for sample, label, query, gallery, path in zip(data_samples, *facts, strict=True):
            self.sizes = sample["sizes"]
            row = sample["vector"].float().cpu(), int(label), bool(query), bool(gallery), path
            self.results.append(row)

    def compute_metrics(self, results: list[tuple[Any, ...]]) -> dict[str, float]:
        rows, *columns, paths = zip(*results, strict=True)
        vectors, (labels, queries, gallery) = torch.stack(rows), map(torch.tensor, columns)
        self.details = []
        asked = queries.nonzero()[:, 0].tolist()
        for query in asked[:: -(-len(asked) // _SHOWN)]:
            scores = (vectors @ vectors[query]).masked_fill(~gallery, -torch.inf)
            scores[query] = -torch.inf
            nearest = scores.topk(min(_SHOWN, int(scores.isfinite().sum()))).indices.tolist()
            hits = [
                {
                    "path": paths[i],
                    "score": scores[i].item(),
                    "correct": bool(labels[i] == labels[query]),
                }
                for i in nearest
            ]
            self.details.append({"path": paths[query], "neighbours": hits})
        apart = {"gallery": vectors[gallery], "gallery_labels": labels[gallery]}
        apart = {} if gallery.all() else apart
        wanted = vectors[queries], labels[queries]
        return evaluate(*wanted, self.ks, sizes=self.sizes, device=get_device(), **apart)
