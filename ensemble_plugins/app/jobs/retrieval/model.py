"""The model with which mmengine's Runner trains an embedding."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from pytorch_metric_learning import losses
from torch import Tensor, nn

from ensemble_plugins.app.engine.data.images import LabelledImages, Normalise
from ensemble_plugins.app.engine.runner.networks import create_network
from ensemble_plugins.app.jobs.retrieval.distillation import Distillation
from ensemble_plugins.app.jobs.retrieval.prefix import FrozenPrefix
from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice, check_count
from ensemble_plugins.core.ranks import gather_batch
from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.io.progress import track
from ensemble_plugins.retrieval import (
    BIEREmbedder,
    BIERLoss,
    BinomialDevianceLoss,
    MultiDepthTrunk,
    SplitHeadLoss,
    SquaredContrastiveLoss,
    TeacherLoss,
    diversify,
    whiten,
)
from ensemble_plugins.retrieval.network import block_names
from ensemble_plugins.teachers.fade import Fade
from ensemble_plugins.teachers.frozen import Teachers

INITIALISATIONS = {"whiten": whiten, "diversify": diversify, "orthogonal": None}
_IMAGES_FOR_INITIALISATION = 4096
_BATCH_SIZE = 32
_MAX_CACHE_BYTES = 4 << 30
_MOST_CLASSES = 20_000
"""Past this, a classifier outweighs most backbones and sees each class too seldom to learn it."""


def build_base_loss(settings: dict[str, Any], num_classes: int, embedding_size: int) -> Any:
    """Build a PML loss, or one of our pair losses, from its ``type`` and keywords."""
    ours = {each.__name__: each for each in (BinomialDevianceLoss, SquaredContrastiveLoss)}
    known = {
        name: loss
        for name, loss in (vars(losses) | ours).items()
        if isinstance(loss, type) and issubclass(loss, losses.BaseMetricLossFunction)
    }
    keywords = dict(settings)
    name = keywords.pop("type", "MultiSimilarityLoss")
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
        image_size: Size,
        base_loss: dict[str, Any] | None = None,
        *,
        pretrained: bool = True,
        model_kwargs: dict[str, Any] | None = None,
        pooling: str = "auto",
        dropped_blocks: int = 0,
        trained_blocks: int | None = None,
        embedding_size: int | None = None,
        members: int | None = None,
        sizes: list[int] | None = None,
        depths: int | list[str] | None = None,
        initialisation: str = "whiten",
        loss: dict[str, Any] | None = None,
        freeze_statistics: bool | None = None,
        preprocessing: dict[str, Any] | None = None,
        teacher_widths: list[int] | None = None,
        teacher_weight: float = 4.0,
        probe_layouts: bool = True,
        split_head: dict[str, Any] | None = None,
        teachers: Teachers | None = None,
    ) -> None:
        if split_head is not None and (loss is not None or base_loss):
            raise ValueError(
                "model.split_head trains the trunk alone, and takes no loss or base_loss: set "
                "model.split_head=None, or start from retrieval/bier_resnet18"
            )
        if dropped_blocks != 0:
            check_count("dropped_blocks", dropped_blocks)
        check_choice("initialisation", initialisation, INITIALISATIONS)
        backbone = create_network(
            name, pretrained, image_size=image_size, num_classes=0, **(model_kwargs or {})
        )
        stated = {**backbone.pretrained_cfg, **(preprocessing or {})}
        super().__init__(Normalise(stated))
        self.preprocessing = {key: list(stated[key]) for key in ("mean", "std")}
        members = members if members is not None else len(sizes or range(3))
        if depths is None:
            check_count("members", members, MAX_MEMBERS)
            depths = members if members <= len(block_names(backbone)) - dropped_blocks else 1
        trunk = MultiDepthTrunk(
            backbone, depths, pooling, image_size, probe_layouts, dropped_blocks
        )
        inputs = trunk.widths if len(trunk.widths) == members else sum(trunk.widths)
        embedder = BIEREmbedder(inputs, sizes, embedding_size=embedding_size, members=members)
        self.trunk, self.embedder = trunk, embedder
        self.image_size, self.initialisation = image_size, initialisation
        self.prefix = None if trained_blocks is None else FrozenPrefix(trunk, trained_blocks)
        self.keeps_statistics = pretrained if freeze_statistics is None else freeze_statistics
        self.distillation: Distillation | None = None
        self._replayed: LabelledImages | None = None
        self._first_rows = [weight[0].tolist() for weight in embedder.weights]

        self.trains_embedder = split_head is None
        embedder.requires_grad_(self.trains_embedder)
        width = sum(embedder.sizes if self.trains_embedder else trunk.widths)
        if split_head is None or num_classes > _MOST_CLASSES:
            self.criterion = build_base_loss(base_loss or {}, num_classes, width)
        else:
            self.criterion = SplitHeadLoss(num_classes, width, **split_head)
        if loss is not None:
            self.criterion = BIERLoss(embedder, self.criterion, **loss)
        self.teachers, self.teacher_weight = teachers, teacher_weight
        self.teacher_loss = TeacherLoss(width, teacher_widths) if teacher_widths else None
        self.fade = self.teacher_loss.fade if self.teacher_loss else Fade()
        self.fade.steps = None if teachers else 0  # a merge has projections, and no teachers

    def init_weights(self) -> None:
        """Leave timm's weights alone. mmengine would draw pretrained ones again."""

    def train(self, mode: bool = True) -> "TimmEmbedder":
        super().train(mode)
        if self.keeps_statistics:
            # A batch of a few classes gives poor batch-norm statistics.
            norms = [m for m in self.trunk.modules() if getattr(m, "running_var", None) is not None]
            # Frozen blocks drop nothing, so that their cached output is the same as running them.
            for module in norms + (self.prefix.modules if self.prefix else []):
                module.training = False
        return self

    @property
    def replays(self) -> bool:
        """Whether the training set gives the frozen prefix's outputs in place of images."""
        return self._replayed is not None

    def network(self) -> nn.Module:
        """Return what is deployed: normalised images in, unit vectors out."""
        return nn.Sequential(self.trunk, self.embedder).eval()

    def forward(self, inputs: Tensor, data_samples: dict[str, Any], mode: str = "predict") -> Any:
        if mode != "loss":
            vectors = self.embedder(self.trunk(inputs)).cpu()  # one wait for the whole batch
            return [{"vector": vector, "sizes": self.embedder.sizes} for vector in vectors]
        features = self.after_prefix(inputs) if self.replays else self.trunk(inputs)
        # Joined before the embedder, whose inputs the diversity loss reads.
        features = gather_batch(features)
        vectors = self.embedder(features) if self.trains_embedder else features
        labels = gather_batch(data_samples["label"])
        with torch.autocast(vectors.device.type, enabled=False):
            if self.teachers:
                loss = self.criterion(vectors[labels >= 0], labels[labels >= 0])
            else:
                loss = self.criterion(vectors, labels)
        terms = self.criterion.terms(loss) if isinstance(self.criterion, BIERLoss) else {}
        if self.teacher_loss:
            strength, targets = self.fade.strength, None
            if self.teachers and strength:
                targets = [*map(gather_batch, self.teachers(inputs, data_samples.get("id")))]
            learnt = self.teacher_loss(vectors, ref_emb=targets)
            loss = loss + self.teacher_weight * learnt
            terms |= {"teachers": learnt.detach() / strength} if strength else {}
        if taught := self.distillation:
            distilled = taught.criterion(vectors, ref_emb=self._teachers_vectors(taught, inputs))
            # A label loss of weight 0 still gives its proxies the gradient that DDP needs.
            loss = taught.label_weight * loss + taught.weight * distilled
            terms["distillation"] = distilled.detach()
        return {"loss": loss, **terms}

    @torch.no_grad()
    def _teachers_vectors(self, taught: Distillation, inputs: Tensor) -> list[Tensor]:
        if self.replays:
            vectors = [model.embedder(model.after_prefix(inputs)) for model in taught.models]
        else:
            vectors = taught.teachers(inputs)
        return [*map(gather_batch, vectors)]

    def learn_from(self, distillation: Distillation) -> None:
        self.distillation = distillation
        if self._replayed is not None and not self._can_cache(self._replayed):
            self._replayed.cache = None
            self._replayed = None

    def after_prefix(self, outputs: Tensor) -> Tensor:
        """Return the trunk's features, given what its frozen prefix made of the images."""
        assert self.prefix
        blank = torch.zeros(1, 3, *height_and_width(self.image_size))
        with self.prefix.replaying(outputs):
            return self.trunk(blank.to(self.data_preprocessor.mean.device))

    def continues_from(self, images: Tensor, outputs: Tensor) -> bool:
        """Return whether the features of ``images`` follow from a prefix's ``outputs`` alone."""
        if self.prefix is None:
            return False
        return torch.allclose(self.after_prefix(outputs), self.trunk(images), atol=1e-4)

    @torch.no_grad()
    def _can_cache(self, dataset: LabelledImages) -> bool:
        """Return whether the prefix's outputs for these images fit, and serve any teachers too."""
        assert self.prefix
        if self.teachers and dataset.ids is None:
            return False
        generator = torch.Generator().manual_seed(0)
        images = torch.randn(2, 3, *height_and_width(self.image_size), generator=generator)
        images, training = images.to(self.data_preprocessor.mean.device), self.training
        self.eval()
        try:
            with self.prefix.recording() as outputs:
                self.trunk(images)
            if outputs[0][0].nbytes * len(dataset) > _MAX_CACHE_BYTES:
                return False
            # In float32, since half precision magnifies the last digit of an averaged weight.
            with torch.autocast(images.device.type, enabled=False):
                with self.prefix.recording() as outputs:
                    self.trunk(images)
                seen = self.distillation.inputs(images) if self.distillation else []
                return all(m.continues_from(x, outputs[0]) for m, x in [(self, images), *seen])
        except (AttributeError, RuntimeError):  # a block returns a tuple, or is bypassed
            return False
        finally:
            self.train(training)

    def loaded_weights(self) -> list[bool]:
        """Return which of the embedder's matrices were replaced since the model was built."""
        pairs = zip(self.embedder.weights, self._first_rows, strict=True)
        return [weight[0].tolist() != first for weight, first in pairs]

    @torch.no_grad()
    def features_of(self, dataset: LabelledImages, rows: Sequence[int]) -> Tensor:
        """Return the trunk's features of these images, as a test would see them."""
        images, features = dataset.unaugmented(rows), []
        starts = range(0, len(rows), _BATCH_SIZE)
        for _ in track(starts, "read images", len(starts)):
            batch = torch.stack([*islice(images, _BATCH_SIZE)])
            features.append(self.trunk(self.data_preprocessor.scale(batch)))
        return torch.cat(features)

    @torch.no_grad()
    def look_at(self, dataset: LabelledImages) -> Tensor:
        """Return features of the training images, and cache the frozen prefix's if asked to."""
        every, prefix = range(len(dataset)), self.prefix
        stride = -(-len(every) // _IMAGES_FOR_INITIALISATION)

        if prefix is not None and self.keeps_statistics and dataset.cache is not None:
            if self._can_cache(dataset):
                with prefix.recording() as outputs:  # a data set with a cache does not augment
                    features = self.features_of(dataset, every)
                dataset.cache = dict(enumerate(row for output in outputs for row in output))
                self._replayed = dataset
                return features[::stride]
            dataset.cache = None
        return self.features_of(dataset, every[::stride])
