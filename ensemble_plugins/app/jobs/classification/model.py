"""The model with which mmengine's Runner trains a timm classifier."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from mmengine import Config
from mmengine.dist import broadcast_object_list
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from timm.data import Mixup
from timm.loss import BinaryCrossEntropy
from torch import Tensor, nn

from ensemble_plugins.app.engine.data.images import Normalise
from ensemble_plugins.app.engine.runner.networks import create_network
from ensemble_plugins.classification import EnsembleTask, member_outputs, wrap
from ensemble_plugins.classification.ensemble import (
    LogitDistillation,
    classifier_layers,
    is_ensemble,
    soften_new_classifier,
)
from ensemble_plugins.classification.host import PREFIX
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.objectives import as_rows
from ensemble_plugins.core.sizes import Size
from ensemble_plugins.teachers.frozen import Teachers

_ONE_LABEL_ONLY = ("mean_probabilities", "multiple_choice")
_FROM_PRETRAINED = {"crop_share": ("crop_pct", 1.0), "interpolation": ("interpolation", "bicubic")}


def follow_pretrained_config(config: Config) -> None:
    """Replace ``"pretrained"`` in the data sets' settings with the value that the model has."""
    name = config.model.name.removeprefix(PREFIX)
    stock = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    overlay = (config.model.get("model_kwargs") or {}).get("pretrained_cfg_overlay") or {}
    for stage in ("train", "val", "test"):
        dataset = (config.get(f"{stage}_dataloader") or {}).get("dataset", {})
        for ours, (theirs, default) in _FROM_PRETRAINED.items():
            if dataset.get(ours) == "pretrained":
                dataset[ours] = overlay.get(theirs, getattr(stock, theirs, default))


def _class_weights(given: Any, classes: int) -> Tensor:
    if not isinstance(given, list | tuple) or len(given) != classes or not any(given):
        raise ValueError(
            f'model.class_weight must be "balanced", or list a weight for each of the {classes} '
            f"classes in their sorted order, got {given!r}"
        )
    for weight in given:
        check_weight("model.class_weight", weight)
    return torch.tensor(given, dtype=torch.float32)


@MODELS.register_module()
class TimmClassifier(BaseModel):
    """A timm model. ``ensemble`` holds the keywords of ``wrap``, or is None for the stock model.

    ``mixup`` and ``cutmix`` are the alpha of each, as in timm, and 0 turns one off.
    ``class_weight`` multiplies the loss of each class. With ``multi_label``, each output is a
    sigmoid, and ``thresholds`` says from which value a label counts. ``dropout`` is timm's
    ``drop_rate``, before the classifier. ``teachers`` are fitted, and come from the run.
    """

    task: EnsembleTask

    def __init__(
        self,
        name: str,
        num_classes: int,
        pretrained: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        ensemble: dict[str, Any] | None = None,
        label_smoothing: float = 0.0,
        image_size: Size | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        mix_probability: float = 1.0,
        class_weight: Sequence[float] | None = None,
        multi_label: bool = False,
        thresholds: Sequence[float] | None = None,
        dropout: float = 0.0,
        teachers: Teachers | None = None,
    ) -> None:
        if multi_label and (objective := (ensemble or {}).get("objective")) in _ONE_LABEL_ONLY:
            raise ValueError(f"the objective {objective!r} needs one label an image: remove it")
        check_weight("dropout", dropout)
        check_weight("mixup", mixup)
        check_weight("cutmix", cutmix)
        check_weight("mix_probability", mix_probability)
        kwargs = {**(model_kwargs or {}), "num_classes": num_classes, "image_size": image_size}
        if dropout:
            kwargs.setdefault("drop_rate", dropout)
        network = create_network(name.removeprefix(PREFIX), pretrained, **kwargs)
        soften_new_classifier(network)
        if ensemble is not None:
            start: dict[str, Any] = {"branch_init": "perturbed" if pretrained else "random"}
            taught: dict[str, Any] = {"teachers": teachers, "teacher_widths": ()}
            wrap(network, **start | ensemble | (taught if teachers else {}))
        super().__init__(Normalise(network.pretrained_cfg))
        self.network, self.image_size = network, image_size
        self.preprocessing = {key: list(network.pretrained_cfg[key]) for key in ("mean", "std")}
        self.multi_label, self.thresholds, self.smoothing = multi_label, thresholds, label_smoothing
        self.criterion: nn.Module = nn.CrossEntropyLoss(label_smoothing=label_smoothing)
        if multi_label:  # summed, to weigh as much as cross-entropy beside the other losses
            self.criterion = BinaryCrossEntropy(smoothing=0, sum_classes=True)
        if class_weight is not None:  # kept out of checkpoints, whose weights are the network's
            weights = _class_weights(class_weight, num_classes)
            self.criterion.register_buffer("weight", weights, persistent=False)
        self.mix = None
        if mixup or cutmix:
            options = {"prob": mix_probability, "label_smoothing": 0, "num_classes": num_classes}
            self.mix = Mixup(mixup, cutmix, **options)
        self.teachers = teachers
        if ensemble is not None:  # as no child, or the state dict would hold the network twice
            object.__setattr__(self, "task", EnsembleTask(network, self.criterion, verbose=False))
            self.fade = self.task.fade
        is_new = pretrained and not getattr(network, "has_loaded_classifier", False)
        self._first_row = classifier_layers(network)[0].weight[0].flatten().tolist() * is_new
        self.distillation: LogitDistillation | None = None

    def init_weights(self) -> None:
        """Leave timm's weights alone. mmengine would draw pretrained ones again."""

    def has_new_classifier(self) -> bool:
        """Whether no rank has loaded weights into the last layer, on a pretrained network."""
        is_new = [
            self._first_row == classifier_layers(self.network)[0].weight[0].flatten().tolist()
        ]
        broadcast_object_list(is_new)  # DDP has replaced the other ranks' weights
        return is_new[0]

    def _mixed(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixed images, and how much of each original is in each, ``(batch, batch)``."""
        assert self.mix
        count = self.mix.num_classes = len(inputs)
        places = torch.arange(count + count % 2, device=inputs.device).clamp(max=count - 1)
        # timm mixes pairs.
        mixed, shares = self.mix(torch.cat([inputs, inputs[-1:]]) if count % 2 else inputs, places)
        return mixed[:count], shares[:count]

    def _losses(self, inputs: Tensor, samples: dict[str, Any]) -> dict[str, Tensor]:
        labels, vectors = samples["label"], list[Tensor]()
        if self.teachers:
            vectors, labels = self.teachers.targets(inputs, labels, samples.get("id"))
        if self.mix:
            (inputs, shares), rows = self._mixed(inputs), as_rows(labels, self.network.num_classes)
            with torch.autocast(inputs.device.type, enabled=False):
                labels, *vectors = (shares @ each for each in (rows, *vectors))
        if self.multi_label:  # as cross-entropy smooths
            labels = (1 - self.smoothing) * labels + self.smoothing / labels.shape[1]
        if is_ensemble(self.network):
            widths = self.network.ensemble.settings.teacher_widths
            # A merge's student has its members' projections, and nothing for them to learn.
            vectors = vectors or [inputs.new_zeros(len(inputs), width) for width in widths]
            losses = self.task(inputs, labels, samples["index"], vectors or None)
            logits = losses.pop("output")
        else:
            logits = self.network(inputs)
            losses = {"loss": self.criterion(logits, labels)}
        if self.distillation:
            losses["loss"] = self.distillation(inputs, logits, losses["loss"])
        return losses

    def forward(self, inputs: Tensor, data_samples: dict[str, Any], mode: str = "predict") -> Any:
        labels = data_samples["label"]
        if labels.ndim > 1 and not self.multi_label:
            raise ValueError(
                "the images have several labels each, but the model was trained to give one"
            )
        if mode == "loss":
            return self._losses(inputs, data_samples)
        if is_ensemble(self.network):
            outputs = member_outputs(self.network, inputs)
            logits, members = outputs.logits, outputs.members
        else:
            logits = self.network(inputs)
            members = logits[None]
        # Fetched as a batch, so that the metric does not wait for the device at each image.
        logits, members, labels = logits.float().cpu(), members.float().cpu(), labels.cpu()
        rows = zip(logits, members.unbind(1), labels, strict=True)
        return [{"row": row, "thresholds": self.thresholds} for row in rows]
