"""The data set, sampler and metric with which mmengine's Runner trains an embedding."""

import warnings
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
from ensemble_plugins.engine.data import LabelledImages
from ensemble_plugins.io.images import require_images
from ensemble_plugins.io.labelled import class_names
from ensemble_plugins.retrieval.data.splits import read_splits
from ensemble_plugins.retrieval.search.evaluation import evaluate, recall_by_class

_SHOWN = 5


@DATASETS.register_module()
class RetrievalImages(LabelledImages):
    """One split of a data set. docs/formats.md gives the layouts, and how each is divided."""

    def __init__(
        self,
        data_root: str,
        split: str,
        layout: str = "folders",
        class_folders: str = "top",
        **image_options: Any,
    ) -> None:
        skipped: list[str] = []
        splits = read_splits(layout, Path(data_root), class_folders, skipped)
        check_choice("split", split, splits)
        samples = splits[split]
        require_images((sample.path for sample in samples), Path(data_root))
        classes = class_names(samples)
        if len(classes) < 2 or len(classes) == len(samples):
            raise ValueError(
                f"the {split} split of {data_root} has {len(classes)} classes in {len(samples)} "
                "images, and needs two classes and two images of one: add more. Unless the data "
                "has splits, half of the classes test, and a fifth of the rest validate"
            )
        super().__init__(samples, classes, **image_options)
        self.skipped = skipped
        seen = set(classes).intersection(class_names(splits["trainval"]))
        if split == "test" and seen:
            warnings.warn(
                f"{len(seen):,} of the {len(classes):,} test classes of {data_root} also train, "
                "so the scores are for new photos of known classes. For unseen classes, give "
                "only the training split as --data",
                stacklevel=1,
            )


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
    """All that ``evaluate`` returns. ``per_class`` then has each class's Recall@1."""

    default_prefix = ""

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
        wanted, apart = vectors[queries], not gallery.all()
        held, device = vectors[gallery] if apart else wanted, torch.device(get_device())
        numbers = labels[queries].numpy(), labels[gallery if apart else queries].numpy()
        searched: dict[str, Any] = {"gallery": held, "gallery_labels": numbers[1]} if apart else {}
        metrics = evaluate(wanted, numbers[0], self.ks, sizes=self.sizes, device=device, **searched)
        names = (self.dataset_meta or {}).get("classes") or range(int(labels.max()) + 1)
        recalls = recall_by_class(wanted, held, numbers, device)
        self.per_class = {str(names[number]): recall for number, recall in recalls.items()}
        return metrics
