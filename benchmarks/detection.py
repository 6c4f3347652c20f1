"""Prints a table of the face detector's losses, scored on windows of FDDB's validation fold.

Each row is one seed of a short run with no refiner. All rows share their background windows: random
ones, and those that a detector with grid loss and one without take most for faces. Scoring windows
ranks the rows quickly, but its rates are not those of a search over whole images.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.utils.data import DataLoader

from ensemble_plugins.detection.acf import ACFDetector
from ensemble_plugins.detection.acf.channels import FACE, WINDOW
from ensemble_plugins.detection.acf.inspection import feature_correlation
from ensemble_plugins.detection.acf.mining import HardNegativeMiningHook
from ensemble_plugins.detection.acf.windows import FaceWindows, faces_of, sampler_of
from ensemble_plugins.detection.occluders import cover
from ensemble_plugins.detection.recall import boxes_of
from ensemble_plugins.engine.config import load_config, overridden, set_data_root
from ensemble_plugins.engine.machine import place_runner, set_precision
from ensemble_plugins.engine.runner import build_runner

FALSE_WINDOWS = 0.005
PLAIN = {"grid": {"weight": 0.0}}
WIDE = {"backbone": {"kernels": (5, 5)}}
ROWS: dict[str, dict[str, Any]] = {
    "hinge, no grid": PLAIN,
    "hinge, grid": {},
    "logistic, no grid": {"grid": {"weight": 0.0, "loss": "logistic"}},
    "logistic, grid": {"grid": {"loss": "logistic"}},
    **{f"block size {size}": {"grid": {"block_size": size}} for size in (1, 2, 8)},
    **{f"λ = {weight:g}": {"grid": {"weight": weight}} for weight in (0.2, 5.0)},
    "deep supervision, no grid": {"grid": {"weight": 0.0, "deep_supervision": 1.0}},
    "deep supervision, grid": {"grid": {"deep_supervision": 1.0}},
    "5x5 kernels, no grid": PLAIN | WIDE,
    "5x5 kernels, grid": WIDE,
}
"""Each row's overrides of the shipped model."""


def fit(config: Config, model: dict[str, Any], windows: FaceWindows, title: str) -> ACFDetector:
    """Train for one epoch on windows that are already cut."""
    config = overridden(config, {"model": model})
    if not config.model.grid.weight:
        config = overridden(config, config.baseline)  # which has its own best learning rates
    runner = build_runner(config, title)
    runner._train_dataloader = DataLoader(windows, collate_fn=pseudo_collate)
    return runner.train().eval()


def face_windows(source: Any, share: float) -> Tensor:
    """Cut each face of 32 px or more, with ``share`` of its box covered by another photograph."""
    random, parts = np.random.default_rng(0), []
    for index in range(len(source)):
        record, donor = source[index], source[(index + len(source) // 2) % len(source)]
        pictures = record["img"], boxes_of(record), donor["img"], boxes_of(donor)
        if share:
            record["img"] = cover(*pictures, share, "inside", random)
        faces = faces_of(record).tolist()
        places = [[x, y, 2 * half / FACE, 0] for x, y, _, half, _ in faces if half >= 16]
        parts.append(sampler_of(record).cut(places, WINDOW, WINDOW))
    return torch.cat(parts)


@torch.no_grad()
def scores_of(detector: ACFDetector, windows: Tensor) -> Tensor:
    return torch.cat([detector(part.float()).flatten(1).amax(1) for part in windows.split(256)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="FDDB as distributed")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/benchmark_detection"))
    parser.add_argument("--steps", type=int, default=500, help="training steps for each row")
    args = parser.parse_args()
    options = [f"train_dataloader.dataset.steps={args.steps}", "train_dataloader.dataset.crops=0"]
    options += ["model.refiner=None", "custom_hooks=None", "train_cfg.max_epochs=1"]
    config = load_config("detection/acf_grid_fddb", options)
    set_data_root(config, args.data)
    config.work_dir = str(args.work_dir)
    set_precision(config, "cpu")
    place_runner(config, "cpu")

    register_all_modules()
    torch.manual_seed(0)
    train, val = (
        DATASETS.build({**config.train_dataloader.dataset, "split": split})
        for split in ("train", "val")
    )
    mining = {
        train: HardNegativeMiningHook(images=400),
        val: HardNegativeMiningHook(negatives=3000),
    }
    for model in (PLAIN, {}):
        miner = fit(config, model, train, "a miner")
        for windows, hook in mining.items():
            hook.mine(miner, windows, seed=0)
    faces, covered = face_windows(val.source, 0), face_windows(val.source, 0.4)

    print("| Loss | Faces | 40% covered | Feature correlation |\n|---|---|---|---|")
    for name, model in ROWS.items():
        detector = fit(config, model, train, name).requires_grad_(False)
        threshold = scores_of(detector, val.negatives).quantile(1 - FALSE_WINDOWS)
        found = [
            (scores_of(detector, part) > threshold).float().mean() for part in (faces, covered)
        ]
        correlation = feature_correlation(detector.extract_feat(faces)[-1])
        cells = [name, *(f"{100 * rate:.1f}" for rate in found), f"{correlation:,.0f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
