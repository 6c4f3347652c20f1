"""The data set, model and metric with which mmengine's Runner trains a timm classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from torch import Tensor, nn

from ensemble_plugins.classification.folding import wrap
from ensemble_plugins.classification.head import is_ensemble, member_outputs
from ensemble_plugins.classification.registry import PREFIX
from ensemble_plugins.classification.task import ensemble_losses
from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.core.measures import agreement, calibration_bins, classifier_measures
from ensemble_plugins.engine.data import SPLITS, LabelledImages, Normalise
from ensemble_plugins.engine.networks import create_network
from ensemble_plugins.io.labelled import Sample, class_names, hold_out, read_labelled

VALIDATION_SHARE = 0.1
_PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def read_splits(root: Path, test_share: float) -> dict[str, list[Sample]]:
    """Read the parts that ``root`` has, and cut the missing ones from the training images."""
    found = {
        _PARTS[name]: path
        for path in (sorted(root.iterdir()) if root.is_dir() else ())
        if (name := path.name.lower().removesuffix(".csv")) in _PARTS
    }
    parts = {name: read_labelled(path) for name, path in found.items() if "train" in found}
    training = parts.get("train") or read_labelled(root)
    test = parts.get("test") or parts.pop("val", None)
    if test is None:
        training, test = hold_out(training, test_share)
    train, val = (
        (training, parts["val"]) if "val" in parts else hold_out(training, VALIDATION_SHARE)
    )
    return {"trainval": training, "train": train, "val": val, "test": test}


@DATASETS.register_module()
class ClassFolders(LabelledImages):
    """A folder per class, or a CSV. docs/formats.md gives the layouts."""

    def __init__(
        self,
        data_root: str,
        split: str,
        classes: Sequence[str] | None = None,
        test_share: float = 1 / 3,
        **image_options: Any,
    ) -> None:
        check_choice("split", split, SPLITS)
        splits = read_splits(Path(data_root), test_share)
        classes = classes or class_names(splits["trainval"])
        if len(classes) < 2 or not splits[split]:
            raise ValueError(
                f"{data_root} has too few images: it needs two classes, and two images in one"
            )
        super().__init__(splits[split], classes, **image_options)


@MODELS.register_module()
class TimmClassifier(BaseModel):
    """A timm model. ``ensemble`` holds the keywords of ``wrap``, or is None for the stock model."""

    def __init__(
        self,
        name: str,
        num_classes: int,
        pretrained: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        ensemble: dict[str, Any] | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        kwargs = {**(model_kwargs or {}), "num_classes": num_classes}
        network = create_network(name.removeprefix(PREFIX), pretrained, **kwargs)
        if ensemble is not None:
            wrap(network, **{"branch_init": "perturbed" if pretrained else "random", **ensemble})
        super().__init__(Normalise(network.pretrained_cfg))
        self.network = network
        self.criterion = nn.CrossEntropyLoss(label_smoothing=label_smoothing)

    def init_weights(self) -> None:
        """Leave timm's weights alone. mmengine would draw pretrained ones again."""

    def forward(self, inputs: Tensor, data_samples: dict[str, Any], mode: str = "predict") -> Any:
        labels = data_samples["label"]
        if mode == "loss":
            if not is_ensemble(self.network):
                return {"loss": self.criterion(self.network(inputs), labels)}
            ids = data_samples["index"]
            losses = ensemble_losses(self.network, self.criterion, inputs, labels, ids)
            return {name: value for name, value in losses.items() if name != "output"}
        if is_ensemble(self.network):
            outputs = member_outputs(self.network, inputs)
            logits, members = outputs.logits, outputs.members
        else:
            logits = self.network(inputs)
            members = logits[None]
        rows = zip(logits.float(), members.float().unbind(1), labels, strict=True)
        return [{"row": row} for row in rows]


@METRICS.register_module()
class EnsembleAccuracy(BaseMetric):
    """Accuracy, likelihood and calibration, and for an ensemble how its members do."""

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [[value.cpu() for value in sample["row"]] for sample in data_samples]

    def compute_metrics(self, results: list[list[Tensor]]) -> dict[str, float]:
        logits, members, labels = map(torch.stack, zip(*results, strict=True))
        members = members.transpose(0, 1)
        classes = self.dataset_meta["classes"]
        winners = members.log_softmax(2)[:, torch.arange(len(labels)), labels].argmax(0)
        wins = torch.bincount(
            winners * len(classes) + labels, minlength=len(members) * len(classes)
        )
        self.details = {
            "classes": classes,
            "calibration": calibration_bins(logits, labels).tolist(),
            "agreement": agreement(members).tolist(),
            "wins": wins.view(len(members), -1).tolist(),
        }
        return classifier_measures(logits, members, labels)
