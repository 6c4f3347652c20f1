"""What an ensemble adds to a training step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine.hub import get_config
from pytorch_metric_learning.losses import MultiSimilarityLoss
from timing import Bench, Rows, Work, row
from torch import Tensor, nn

import ensemble_plugins.detection  # noqa: F401 - registers the grid heads
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.classification import EnsembleTask, wrap
from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss, MultiDepthTrunk, SplitHeadLoss

CLASSES = 200
REDRAWN = "members drawn anew"


def _step(bench: Bench, modules: list[Any], loss: Callable[[], Tensor]) -> Work:
    whole: Any = nn.ModuleList(modules)
    whole.to(bench.device, memory_format=torch.channels_last)
    # A rate of 0 keeps the work the same in every round.
    optimiser = torch.optim.AdamW(whole.parameters(), lr=0, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def _batch(bench: Bench) -> tuple[Tensor, Tensor]:
    count, side = 8, 32 if bench.small else 224  # short steps make many rounds, and a steady ratio
    images = torch.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last)
    return images.to(bench.device), torch.arange(count, device=bench.device) // 4


def classifier_step(
    bench: Bench, diversity: str | None, name: str = "resnet18", classes: int = CLASSES
) -> Work:
    images, labels = _batch(bench)
    model = timm.create_model(name, num_classes=classes).to(bench.device)
    if diversity is None:
        return _step(bench, [model], lambda: F.cross_entropy(model(images), labels))
    task = EnsembleTask(wrap(model, diversity=None if diversity == REDRAWN else diversity))
    return _step(bench, [model], lambda: task(images, labels)["loss"])


def embedder_step(bench: Bench, diversity: str | None) -> Work:
    images, labels = _batch(bench)
    trunk, criterion = timm.create_model("resnet18", num_classes=0), MultiSimilarityLoss()
    embedder: nn.Module = nn.Linear(512, 512)
    if diversity == REDRAWN:  # whose embedder is fitted after training
        trunk, embedder = MultiDepthTrunk(trunk, depths=3), nn.Identity()
        criterion = SplitHeadLoss(CLASSES, sum(trunk.widths))
    elif diversity:
        trunk = MultiDepthTrunk(trunk, depths=3)
        embedder = BIEREmbedder(trunk.widths)
        criterion = BIERLoss(embedder, criterion, diversity=diversity)
    modules = [trunk, embedder, criterion]
    return _step(bench, modules, lambda: criterion(embedder(trunk(images)), labels))


def retinanet(bench: Bench, head: str) -> Any:
    """Return mmdet's own 80-class RetinaNet, with that type of head."""
    register_all_modules()
    depth = 18 if bench.small else 50
    config = get_config(f"mmdet::retinanet/retinanet_r{depth}_fpn_1x_coco.py")
    config.model.backbone.init_cfg, config.model.bbox_head.type = None, head
    detector = MODELS.build(config.model)
    nn.init.constant_(detector.bbox_head.retina_cls.bias, -4.6)  # the head's prior of 1%
    return detector.to(bench.device)


def default_detector(bench: Bench, addition: str | None) -> Any:
    """Return the detector of ``detection/gfl``, for 80 classes."""
    register_all_modules()
    model = load_config("detection/gfl", ["model.backbone.pretrained=False"]).model
    model.neck.in_channels, model.bbox_head.num_classes = [40, 112, 320], 80
    if addition == REDRAWN:
        model.update(type="TaughtDetector", student={"type": model.type}, members=16)
    elif addition:
        model.bbox_head.type = addition
    return MODELS.build(model).to(bench.device)


def detector_step(bench: Bench, kind: Any, build: Callable[..., Any] = retinanet) -> Work:
    from mmdet.testing import demo_mm_inputs  # needs the ops that the plugin supplies

    detector, side = build(bench, kind), 64 if bench.small else 384
    batch = demo_mm_inputs(2, [[3, side, side]] * 2, num_items=[7, 7], num_classes=80)
    batch = detector.data_preprocessor(batch, training=True)
    return _step(
        bench, [detector], lambda: detector.parse_losses(detector(**batch, mode="loss"))[0]
    )


def _build_and_repeat(build: Callable[[], Work]) -> None:
    step = build()
    step()
    step()  # now with the optimiser's state


def steps(bench: Bench) -> Rows:
    losses = [None, REDRAWN, "activation", "adversarial"]
    jobs: list[tuple[str, Callable[..., Work], list[Any]]] = [
        ("ResNet-18 classifier", classifier_step, losses),
        ("MobileNetV3-small", partial(classifier_step, name="mobilenetv3_small_100"), losses[:2]),
        ("ResNet-18, 10,000 classes", partial(classifier_step, classes=10_000), losses[:2]),
        ("ResNet-18 embedder", embedder_step, losses),
        ("RetinaNet", detector_step, ["RetinaHead", "GridRetinaHead"]),
        ("GFL", partial(detector_step, build=default_detector), [None, REDRAWN, "GridGFLHead"]),
    ]
    for name, build, kinds in jobs:
        builders = [partial(build, bench, kind) for kind in kinds]
        peaks = [bench.peak(partial(_build_and_repeat, builder)) for builder in builders]
        times = bench.race([builder() for builder in builders])
        for kind, own, peak in list(zip(kinds, times, peaks, strict=True))[1:]:
            yield row(f"training step: {name}, {kind}", own, times[0], (peak, peaks[0]))


class _Classifier(nn.Module):
    """The least that can be wrapped: timm's head, on features that are given."""

    def __init__(self) -> None:
        super().__init__()
        self.num_classes, self.fc = CLASSES, nn.Linear(512, CLASSES)
        self.pretrained_cfg = {"input_size": (512, 1, 1), "classifier": "fc"}

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, features: Tensor) -> Tensor:
        return self.fc(features.flatten(1))


def loss_alone(bench: Bench, job: str, diversity: str, members: int, batch: int) -> Work:
    """Return the forward and backward pass from 512 pooled features."""
    features = torch.rand(batch, 512, device=bench.device, requires_grad=True)
    labels = torch.arange(batch, device=bench.device) // 4 % CLASSES
    if job == "classifier":
        model = wrap(_Classifier().to(bench.device), members=members, diversity=diversity)
        task = EnsembleTask(model)
        return lambda: task(features, labels)["loss"].backward()
    embedder = BIEREmbedder(512, members=members).to(bench.device)
    criterion = BIERLoss(embedder, diversity=diversity)
    return lambda: criterion(embedder(features), labels).backward()


def losses(bench: Bench) -> Rows:
    """A row for the most members. Its note has the ratios of 2, 4 and 8."""
    counts, batches = (1, 2, 4, 8, 16), (8,) if bench.small else (64, 256, 1024)
    for job in ("classifier", "embedder"):
        for diversity in ("activation", "adversarial"):
            for batch in batches:
                passes = [loss_alone(bench, job, diversity, count, batch) for count in counts]
                times = bench.race(passes, share=0.02)
                fewer = torch.tensor(times[1:-1] / times[0]).quantile(0.5, dim=1)
                note = "2, 4, 8 members: " + ", ".join(f"{ratio:.1f}" for ratio in fewer)
                name = f"loss: {job}, {diversity}, 16 members, batch {batch:,}"
                peaks = bench.peak(passes[-1]), bench.peak(passes[0])
                yield row(name, times[-1], times[0], peaks, note)
