"""The model with which mmengine's Runner trains a timm classifier."""

from typing import Any

import timm
import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from timm.data import Mixup
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble.distillation import LogitDistillation
from ensemble_plugins.classification.ensemble.folding import wrap
from ensemble_plugins.classification.ensemble.head import is_ensemble, member_outputs
from ensemble_plugins.classification.ensemble.task import ensemble_losses
from ensemble_plugins.classification.host.registry import PREFIX
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.engine.data.images import Normalise
from ensemble_plugins.engine.runner.networks import create_network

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


@MODELS.register_module()
class TimmClassifier(BaseModel):
    """A timm model. ``ensemble`` holds the keywords of ``wrap``, or is None for the stock model.

    ``mixup`` and ``cutmix`` are the alpha of each, as in timm, and 0 turns one off.
    """

    def __init__(
        self,
        name: str,
        num_classes: int,
        pretrained: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        ensemble: dict[str, Any] | None = None,
        label_smoothing: float = 0.0,
        image_size: int | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        mix_probability: float = 1.0,
    ) -> None:
        check_weight("mixup", mixup)
        check_weight("cutmix", cutmix)
        check_weight("mix_probability", mix_probability)
        kwargs = {**(model_kwargs or {}), "num_classes": num_classes, "image_size": image_size}
        network = create_network(name.removeprefix(PREFIX), pretrained, **kwargs)
        if ensemble is not None:
            wrap(network, **{"branch_init": "perturbed" if pretrained else "random", **ensemble})
        super().__init__(Normalise(network.pretrained_cfg))
        self.network, self.image_size = network, image_size
        self.preprocessing = {key: list(network.pretrained_cfg[key]) for key in ("mean", "std")}
        self.criterion = nn.CrossEntropyLoss(label_smoothing=label_smoothing)
        self.mix = None
        if mixup or cutmix:
            options = {"prob": mix_probability, "label_smoothing": 0, "num_classes": num_classes}
            self.mix = Mixup(mixup, cutmix, **options)
        self.distillation: LogitDistillation | None = None

    def init_weights(self) -> None:
        """Leave timm's weights alone. mmengine would draw pretrained ones again."""

    def _losses(self, inputs: Tensor, labels: Tensor, ids: Tensor) -> dict[str, Tensor]:
        if self.mix:
            count = len(inputs)
            if count % 2:  # timm mixes pairs
                inputs, labels = (torch.cat([rows, rows[-1:]]) for rows in (inputs, labels))
            inputs, labels = (rows[:count] for rows in self.mix(inputs, labels))
        if is_ensemble(self.network):
            losses = ensemble_losses(self.network, self.criterion, inputs, labels, ids)
            logits = losses.pop("output")
        else:
            logits = self.network(inputs)
            losses = {"loss": self.criterion(logits, labels)}
        if self.distillation:
            losses["loss"] = self.distillation(inputs, logits, losses["loss"])
        return losses

    def forward(self, inputs: Tensor, data_samples: dict[str, Any], mode: str = "predict") -> Any:
        labels = data_samples["label"]
        if mode == "loss":
            return self._losses(inputs, labels, data_samples["index"])
        if is_ensemble(self.network):
            outputs = member_outputs(self.network, inputs)
            logits, members = outputs.logits, outputs.members
        else:
            logits = self.network(inputs)
            members = logits[None]
        # Fetched as a batch, so that the metric does not wait for the device at each image.
        logits, members, labels = logits.float().cpu(), members.float().cpu(), labels.cpu()
        rows = zip(logits, members.unbind(1), labels, strict=True)
        return [{"row": row} for row in rows]
