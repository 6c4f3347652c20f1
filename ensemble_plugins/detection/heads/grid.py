"""Grid loss for any dense head, as a module that watches the head's stock training step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.utils import reduce_mean
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_count, check_weight
from ensemble_plugins.core.grid import MARGIN_LOSSES, block_scores, count_blocks, margin_loss

COVERED = 0.5  # the share of a block from which it is excused
_MIN_NEGATIVES = 16


@dataclass
class Step:
    """What the stock head computed in one training step, level by level."""

    layers: list[list[Tensor]]
    """The classifier's input, then that of each supervised layer of the tower."""
    classifiers: list[nn.Conv2d] = field(default_factory=list)
    criterion_calls: list[tuple[Any, ...]] = field(default_factory=list)
    occluded: Tensor | None = None
    """The pixels that an augmentation covered, ``(images, 1, height, width)``."""

    @property
    def outputs(self) -> int:
        """The classifier's outputs for each anchor."""
        return self.criterion_calls[0][0].shape[1]


class _Samples(NamedTuple):
    """Pairs of a prior and a class. The rows of every field are in order of level."""

    priors: list[Tensor]
    """Those of each level, counted by image, row, column, then anchor."""
    classes: Tensor
    targets: Tensor
    """0 for background; for an object 1, or the quality that the head's loss asks for."""
    is_object: Tensor


def _take(values: Tensor, rows: Tensor) -> Tensor:
    """Return ``values[rows]``, whose own gradient sums repeated rows in no fixed order on a CPU."""
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class GridLoss(nn.Module):
    """Everything that grid loss adds to a head. Export drops this module and nothing else.

    Args:
        classifier: the head's stock classifier, whose kernel is the template.
        tower_channels: the input width of each layer before the classifier.
        weight: λ, the weight of the blocks' losses.
        block_size: the side of a block, in cells.
        loss: ``"hinge"``, ``"logistic"``, or ``"head"`` for the head's own ``loss_cls``.
        template_size: the side of the template. Unless it is the classifier's, an auxiliary
            template is trained. The default is the classifier's, or 3 if that is 1.
        deep_supervision: also train an auxiliary template on the input of each tower layer.
        negatives: how many of the highest-scoring background samples to take for each object.
    """

    def __init__(
        self,
        classifier: nn.Conv2d,
        tower_channels: Sequence[int],
        *,
        weight: float = 0.25,
        block_size: int = 2,
        loss: str = "hinge",
        template_size: int | None = None,
        deep_supervision: bool = False,
        negatives: int = 3,
    ) -> None:
        super().__init__()
        size = max(3, classifier.kernel_size[0]) if template_size is None else template_size
        check_weight("weight", weight)
        check_choice("loss", loss, (*MARGIN_LOSSES, "head"))
        check_count("negatives", negatives)
        check_count("template_size", size, 31)
        check_count("block_size", block_size, size)
        if size % 2 == 0:
            raise ValueError(f"template_size must be odd, to have a centre, got {size}")
        self.weight_of_blocks, self.block_size, self.loss = weight, block_size, loss
        self.size, self.negatives, self.deep_supervision = size, negatives, deep_supervision

        self.splits_classifier = size == classifier.kernel_size[0]
        widths = [classifier.in_channels, *(tower_channels if deep_supervision else ())]
        outputs, auxiliary = classifier.out_channels, widths[self.splits_classifier :]
        # Bare parameters, since the head's init_cfg would overwrite those of a Conv2d.
        self.templates = nn.ParameterList(
            0.01 * torch.randn(outputs, width, size, size) for width in auxiliary
        )
        self.biases = nn.ParameterList(torch.zeros(outputs) for _ in auxiliary)
        blocks = count_blocks(size, size, block_size)
        self.offsets = nn.Parameter(torch.zeros(len(widths), outputs, blocks))

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if not any(key.startswith(prefix) for key in state_dict):  # a stock checkpoint
            state_dict.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @contextmanager
    def watch(
        self,
        classifiers: Sequence[nn.Module],
        towers: Sequence[Sequence[nn.Module]],
        criterion: nn.Module,
    ) -> Iterator[Step]:
        """Record the stock step. There is one classifier and tower, or one for each level."""
        depths = list(zip(*towers, strict=True)) if self.deep_supervision else []
        step = Step([[] for _ in range(1 + len(depths))])
        with ExitStack() as hooks:

            def record(module: nn.Module, into: list[Any], pick: Any) -> None:
                hook = module.register_forward_pre_hook(lambda *call: into.append(pick(*call)))
                hooks.enter_context(hook)

            for modules, inputs in zip([classifiers, *depths], step.layers, strict=True):
                for module in modules:
                    record(module, inputs, lambda _, args: args[0])
            for module in classifiers:
                record(module, step.classifiers, lambda called, _: called)
            record(criterion, step.criterion_calls, lambda _, args: args)
            yield step

    @torch.no_grad()
    def _choose(self, step: Step, num_classes: int) -> _Samples:
        """Take every object, and the background that the head scores highest.

        Block scores for every prior and class would multiply the head's memory.
        """
        scores, labels, qualities, best = [], [], [], []
        for level, targets, *weights in step.criterion_calls:
            label, quality = targets if isinstance(targets, tuple) else (targets, None)
            scores.append(level[:, :num_classes])
            labels.append(label)
            qualities.append(torch.ones_like(label) if quality is None else quality)
            usable = label >= num_classes
            if weights:  # the assigner ignores some priors
                usable &= weights[0] > 0
            best.append(scores[-1].amax(1).float().masked_fill(~usable, -torch.inf))
        label, quality, background = map(torch.cat, (labels, qualities, best))
        is_object = label < num_classes
        # The loss waits for a GPU twice, to size its tensors: here, and for each level's count.
        total, spare = torch.stack([is_object, background > -torch.inf]).sum(1).tolist()
        wanted = min(spare, max(_MIN_NEGATIVES, self.negatives * total))
        objects = is_object.nonzero_static(size=total)[:, 0]
        priors = torch.cat([objects, background.topk(wanted).indices]).sort().values
        sizes = [
            features[:, 0].numel() * classifier.out_channels // step.outputs
            for features, classifier in zip(step.layers[0], step.classifiers, strict=True)
        ]
        starts = [0, *accumulate(sizes)]
        bounds = torch.stack([(priors < start).sum() for start in starts]).tolist()
        parts = priors.tensor_split(bounds[1:-1])
        by_level = [part - start for part, start in zip(parts, starts, strict=False)]
        maps = scores if len(scores) > 1 else scores[0].split(sizes)
        likeliest = [each[rows].argmax(1) for each, rows in zip(maps, by_level, strict=True)]
        is_object = is_object[priors]
        classes = torch.where(is_object, label[priors], torch.cat(likeliest))
        return _Samples(by_level, classes, quality[priors].float() * is_object, is_object)

    def _windows(self, features: Tensor, positions: Tensor) -> Tensor:
        """Return the zero-padded window around each position, ``(samples, channels, k, k)``."""
        height, width = features.shape[2:]
        image, row = positions // (height * width), positions // width % height
        column = positions % width
        reach = torch.arange(self.size, device=features.device) - self.size // 2
        rows, columns = row[:, None, None] + reach[:, None], column[:, None, None] + reach
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = (image[:, None, None] * height + rows % height) * width + columns % width
        cells = _take(features.permute(0, 2, 3, 1).flatten(0, 2), places)
        return (cells * inside[..., None]).permute(0, 3, 1, 2)

    def _block_scores(self, step: Step, layer: int, samples: _Samples) -> Tensor:
        """Return ``(samples, blocks)`` for one supervised layer."""
        scores, auxiliary = [], layer - self.splits_classifier
        by_level = samples.priors, samples.classes.split([len(part) for part in samples.priors])
        for features, classifier, priors, classes in zip(
            step.layers[layer], step.classifiers, *by_level, strict=True
        ):
            anchors = classifier.out_channels // step.outputs
            rows = priors % anchors * step.outputs + classes
            template, bias = classifier.weight, classifier.bias
            if auxiliary >= 0:
                template, bias = self.templates[auxiliary], self.biases[auxiliary]
            assert bias is not None
            windows = self._windows(features, priors // anchors)
            template, bias, offsets = (
                _take(values, rows) for values in (template, bias, self.offsets[layer])
            )
            scores.append(block_scores(windows, template, bias, offsets, self.block_size))
        return torch.cat(scores)

    def _visible(self, step: Step, samples: _Samples) -> Tensor | None:
        """Return ``(samples, blocks)``: false where an object's block is mostly covered."""
        if step.occluded is None:
            return None
        cells = []
        for features, classifier, priors in zip(
            step.layers[0], step.classifiers, samples.priors, strict=True
        ):
            covered = F.interpolate(step.occluded, features.shape[2:], mode="area")
            cells.append(
                self._windows(covered, priors // (classifier.out_channels // step.outputs))
            )
        shares = F.avg_pool2d(torch.cat(cells), self.block_size, ceil_mode=True).flatten(1)
        return (shares < COVERED) | ~samples.is_object[:, None]

    def _penalty(
        self,
        scores: Tensor,
        samples: _Samples,
        step: Step,
        criterion: Any,
        visible: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of ``(samples, blocks)`` scores, summed over the samples."""
        if self.loss != "head":
            return margin_loss(scores, 2.0 * samples.is_object - 1, self.loss, visible).sum()
        blocks = scores.shape[1]
        # To the head's loss each pair is a problem of one class, so 0 is the object.
        targets: Any = (~samples.is_object).long().repeat_interleave(blocks)
        if isinstance(step.criterion_calls[0][1], tuple):
            targets = targets, samples.targets.repeat_interleave(blocks)
        visible = torch.ones_like(scores) if visible is None else visible
        count = visible.sum(1, keepdim=True).clamp(min=1)
        return criterion((count * scores).reshape(-1, 1), targets, (visible / count).flatten(), 1)

    def forward(self, step: Step, criterion: nn.Module, num_classes: int) -> dict[str, Tensor]:
        """Return the terms to add to the head's losses."""
        samples = self._choose(step, num_classes)
        objects = reduce_mean(samples.is_object.sum().float())
        count = objects.clamp(min=1) * (1 + self.negatives)
        blocks, wholes, visible = [], [], self._visible(step, samples)
        for layer in range(len(step.layers)):
            scores = self._block_scores(step, layer, samples)
            blocks.append(self._penalty(scores, samples, step, criterion, visible))
            if layer or not self.splits_classifier:  # the head's loss trains its own template
                wholes.append(self._penalty(scores.sum(1, keepdim=True), samples, step, criterion))
        losses = {"loss_grid": self.weight_of_blocks * torch.stack(blocks).sum() / count}
        if wholes:
            losses["loss_templates"] = torch.stack(wholes).sum() / count
        return losses
