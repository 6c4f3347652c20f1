"""The model with which mmengine's Runner trains an embedding, and the hook that starts it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, MODELS
from mmengine.runner import Runner
from pytorch_metric_learning import losses
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.core.ranks import joined_batch
from ensemble_plugins.engine.data import LabelledImages, Normalise, image_batches
from ensemble_plugins.engine.networks import create_network
from ensemble_plugins.retrieval.losses import pair_losses
from ensemble_plugins.retrieval.losses.bier import BIERLoss
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder
from ensemble_plugins.retrieval.network.initialisation import diversify, whiten
from ensemble_plugins.retrieval.network.prefix import FrozenPrefix
from ensemble_plugins.retrieval.network.trunk import MultiDepthTrunk

INITIALISATIONS = {"whiten": whiten, "diversify": diversify, "orthogonal": None}
_IMAGES_FOR_INITIALISATION = 4096
_MAX_CACHE_BYTES = 4 << 30


def build_base_loss(settings: dict[str, Any], num_classes: int, embedding_size: int) -> Any:
    """Build a PML loss, or one of our pair losses, from its ``type`` and keywords."""
    known = {
        name: loss
        for name, loss in (vars(losses) | vars(pair_losses)).items()
        if isinstance(loss, type) and issubclass(loss, losses.BaseMetricLossFunction)
    }
    keywords = dict(settings)
    name = keywords.pop("type", None)
    check_choice("base_loss.type", name, sorted(n for n in known if not n.startswith("_")))
    if issubclass(known[name], losses.WeightRegularizerMixin):  # it has proxies or a classifier
        keywords |= {"num_classes": num_classes, "embedding_size": embedding_size}
    return known[name](**keywords)


@MODELS.register_module()
class TimmEmbedder(BaseModel):
    """A timm backbone, an embedder and their loss. docs/retrieval.md explains each setting."""

    def __init__(
        self,
        name: str,
        num_classes: int,
        image_size: int,
        base_loss: dict[str, Any],
        *,
        pretrained: bool = True,
        model_kwargs: dict[str, Any] | None = None,
        pooling: str = "auto",
        trained_blocks: int | None = None,
        embedding_size: int | None = None,
        members: int | None = None,
        sizes: list[int] | None = None,
        depths: int | list[str] | None = None,
        initialisation: str = "whiten",
        loss: dict[str, Any] | None = None,
    ) -> None:
        check_choice("initialisation", initialisation, INITIALISATIONS)
        backbone = create_network(name, pretrained, num_classes=0, **(model_kwargs or {}))
        super().__init__(Normalise(backbone.pretrained_cfg))
        members = members if members is not None else len(sizes or range(3))
        trunk = MultiDepthTrunk(
            backbone, members if depths is None else depths, pooling, image_size
        )
        inputs = trunk.widths if len(trunk.widths) == members else sum(trunk.widths)
        embedder = BIEREmbedder(inputs, sizes, embedding_size=embedding_size, members=members)
        self.trunk, self.embedder = trunk, embedder
        self.image_size, self.initialisation = image_size, initialisation
        self.prefix = None if trained_blocks is None else FrozenPrefix(trunk, trained_blocks)
        self.keeps_statistics = pretrained
        self.replays = False

        self.criterion = build_base_loss(base_loss, num_classes, sum(embedder.sizes))
        if loss is not None:
            self.criterion = BIERLoss(embedder, self.criterion, **loss)

    def init_weights(self) -> None:
        """Leave timm's weights alone. mmengine would draw pretrained ones again."""

    def train(self, mode: bool = True) -> "TimmEmbedder":
        super().train(mode)
        if self.keeps_statistics:  # a batch of a few classes gives poor batch-norm statistics
            self.trunk.eval()
        return self

    def network(self) -> nn.Module:
        """Return what is deployed: normalised images in, unit vectors out."""
        return nn.Sequential(self.trunk, self.embedder).eval()

    def forward(self, inputs: Tensor, data_samples: dict[str, Any], mode: str = "predict") -> Any:
        if mode != "loss":
            vectors = self.embedder(self.trunk(inputs))
            return [{"vector": vector, "sizes": self.embedder.sizes} for vector in vectors]
        if self.replays and self.prefix:
            features = self._continue(self.prefix, inputs)
        else:
            features = self.trunk(inputs)
        # Joined before the embedder, whose inputs the diversity loss reads.
        vectors = self.embedder(joined_batch(features))
        with torch.autocast(vectors.device.type, enabled=False):
            loss = self.criterion(vectors, joined_batch(data_samples["label"]))
        terms = self.criterion._terms(loss) if isinstance(self.criterion, BIERLoss) else {}
        return {"loss": loss, **terms}

    def _can_cache(self, prefix: FrozenPrefix, count: int) -> bool:
        """Return whether ``count`` outputs fit, and all that follows depends on them alone."""
        generator = torch.Generator().manual_seed(0)
        images = torch.randn(2, 3, self.image_size, self.image_size, generator=generator)
        images = images.to(self.data_preprocessor.mean.device)
        try:
            with prefix.recording() as outputs:
                expected = self.trunk(images)
            same = torch.allclose(self._continue(prefix, outputs[0]), expected, atol=1e-4)
        except (AttributeError, RuntimeError):  # a block returns a tuple, or is bypassed
            return False
        return same and outputs[0][0].nbytes * count <= _MAX_CACHE_BYTES

    def _continue(self, prefix: FrozenPrefix, outputs: Tensor) -> Tensor:
        blank = torch.zeros(1, 3, self.image_size, self.image_size)
        with prefix.replaying(outputs):
            return self.trunk(blank.to(self.data_preprocessor.mean.device))

    @torch.no_grad()
    def look_at(self, dataset: LabelledImages) -> Tensor:
        """Return features of the training images, and cache the frozen prefix's if asked to."""
        paths, prefix = dataset.image_paths(), self.prefix
        stride = -(-len(paths) // _IMAGES_FOR_INITIALISATION)

        def batches(chosen: list[Path]) -> Iterator[Tensor]:
            read = image_batches(chosen, dataset.size, dataset.crop_share, "read images")
            return map(self.data_preprocessor.scale, read)

        if prefix is not None and self.keeps_statistics and dataset.cache is not None:
            if self._can_cache(prefix, len(paths)):
                with prefix.recording() as outputs:
                    features = torch.cat([self.trunk(images) for images in batches(paths)])
                dataset.cache = dict(enumerate(row for output in outputs for row in output))
                self.replays = True
                return features[::stride]
            dataset.cache = None
        return torch.cat([self.trunk(images) for images in batches(paths[::stride])])


@HOOKS.register_module()
class StartEmbedderHook(Hook):
    """Starts the embedder from the training images' features, unless weights were loaded."""

    def before_train(self, runner: Runner) -> None:
        model = runner.model.module if runner.distributed else runner.model
        with runner.optim_wrapper.optim_context(model.eval()):  # in the precision of training
            features = model.look_at(runner.train_dataloader.dataset)
        initialise = INITIALISATIONS[model.initialisation]
        if initialise and not runner._has_loaded:
            initialise(model.embedder, features)
            for weight in model.embedder.parameters():
                broadcast(weight.data)
