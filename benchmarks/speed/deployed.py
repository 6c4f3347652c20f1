"""What runs after export."""

import json
import tempfile
from collections import Counter
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
import timm
import torch
import torch.nn.functional as F
from mmcv.transforms import Compose
from mmdet.utils import register_all_modules
from timing import Bench, Rows, row
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from training import retinanet

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.export import write_program
from ensemble_plugins.app.jobs.detection.export import stock
from ensemble_plugins.classification import fold, wrap
from ensemble_plugins.detection.acf.channels import ChannelSampler
from ensemble_plugins.detection.acf.detector import ACFDetector, Search
from ensemble_plugins.detection.acf.pyramid import Pyramid
from ensemble_plugins.io.faces.fddb import read_folds
from ensemble_plugins.retrieval import BIEREmbedder, MultiDepthTrunk
from ensemble_plugins.scoring.fddb import ROC, match_image

FRAME = 640, 480


class _Unit(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


def _operations(network: nn.Module, images: Tensor) -> Counter[str]:
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
        network(images)
    return Counter(f"{e.name}{e.input_shapes}" for e in recorded.events() if "aten" in e.name)


def _program(network: nn.Module, images: Tensor) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        write_program(network.eval(), images, Path(folder))
        return torch.export.load(Path(folder, "model.pt2")).module()


@torch.no_grad()
def exports(bench: Bench) -> Rows:
    side = 64 if bench.small else 224
    images = torch.randn(8, 3, side, side, device=bench.device)

    def resnet(classes: int) -> Any:
        return timm.create_model("resnet18", num_classes=classes).to(bench.device).eval()

    detector, plain = (retinanet(bench, "RetinaHead").eval() for _ in range(2))
    trained = Checkpoint(Path(), retinanet(bench, "GridRetinaHead").state_dict())
    trained.load_into(detector, stock.stock_weights(trained))
    trunk = MultiDepthTrunk(resnet(0), depths=3)
    embedders = (
        nn.Sequential(trunk, BIEREmbedder(trunk.widths)),
        nn.Sequential(resnet(0), nn.Linear(512, 512), _Unit()),
    )
    for name, networks, inputs, share in [
        ("ResNet-18 classifier", [fold(wrap(resnet(200))).eval(), resnet(200)], images, 0.2),
        ("RetinaNet", [detector, plain], images[:1], 0.2),
        (
            "ResNet-18 embedder",
            [_program(e.to(bench.device), images) for e in embedders],
            images,
            1,
        ),
    ]:
        passes = [partial(network, inputs) for network in networks]
        ours, peer = bench.race(passes, share)
        mine, theirs = (_operations(network, inputs) for network in networks)
        note = "the same operations" if mine == theirs else "other operations"
        yield row(f"inference: {name}", ours, peer, [*map(bench.peak, passes)], note)


def _frame(path: Path) -> np.ndarray:
    """Scale a photograph to cover the frame, and cut off the rest."""
    image = mmcv.imread(path)
    scale = max(FRAME[0] / image.shape[1], FRAME[1] / image.shape[0])
    return cv2.resize(image, None, fx=scale, fy=scale)[: FRAME[1], : FRAME[0]].copy()


def _yunet_rate(yunet: Any, photographs: list[Any]) -> float:
    matches = []
    for photograph in photographs:
        image = mmcv.imread(photograph.path)
        yunet.setInputSize(size := image.shape[1::-1])
        found = yunet.detect(image)[1]
        boxes = [] if found is None else found[:, [0, 1, 2, 3, -1]].tolist()
        matches.append(match_image(photograph.ellipses, boxes, size))
    faces = sum(len(photograph.ellipses) for photograph in photographs)
    return ROC.from_matches(matches, faces).summary()["tpr@0.1fppi"]


def _face_row(bench: Bench, path: Path, yunet: Any, frames: list[np.ndarray]) -> list[str]:
    checkpoint = Checkpoint.read(path)
    detector = stock.stock_detector(checkpoint).to(bench.device)
    steps = stock.stock_config(checkpoint)["test_dataloader"]["dataset"]["pipeline"]
    pipeline = Compose([{"type": "mmdet.LoadImageFromNDArray"}, *steps[1:]])
    turns = [cycle(frames) for _ in range(3)]  # in a round, all see the same frame

    def detect() -> None:
        packed = pipeline({"img": next(turns[0]), "img_id": 0})
        detector.test_step({key: [value] for key, value in packed.items()})

    def pyramid() -> None:
        image = torch.from_numpy(next(turns[2])).permute(2, 0, 1).to(bench.device)
        Pyramid(
            ChannelSampler(image),
            60,
            detector.search.scales_per_octave,
            detector.search.exact_every,
        )

    contenders = [detect, lambda: yunet.detect(next(turns[1]))]
    if is_acf := isinstance(detector, ACFDetector):
        detector.search = Search(**{**vars(detector.search), "min_face": 60})
    times = bench.race(contenders + [pyramid] * is_acf, share=0.3)
    rate = json.loads((path.parent / "metrics.json").read_text())["tpr@0.1fppi"]
    note = f"the pyramid takes {np.median(times[2] / times[0]):.0%}; " if is_acf else ""
    note += f"finds {rate:.3f}"
    return row(f"640 x 480: {type(detector).__name__}", times[0], times[1], note=note)


@torch.no_grad()
def faces(bench: Bench) -> Rows:
    register_all_modules()
    cv2.setNumThreads(torch.get_num_threads())
    photographs = read_folds(bench.fddb, (9, 10))
    yunet = cv2.FaceDetectorYN.create(str(bench.yunet), "", FRAME, score_threshold=0.3)
    rate = _yunet_rate(yunet, photographs)
    yunet.setInputSize(FRAME)
    frames = [_frame(photograph.path) for photograph in photographs[::20]]
    for path in bench.detectors:
        *cells, note = _face_row(bench, path, yunet, frames)
        yield [*cells, f"{note}, and YuNet {rate:.3f}"]
