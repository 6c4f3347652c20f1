"""Our training loader beside timm's, and a whole ``train`` beside timm's ``train.py``."""

import io
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage.data import astronaut
from timing import Bench, Rows, row
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_dataset, create_loader

from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.images import Normalise
from ensemble_plugins.app.engine.runner.devices import join_ranks
from ensemble_plugins.app.engine.runner.loaders import build_loader
from ensemble_plugins.app.engine.runner.precision import optim_wrapper_type
from ensemble_plugins.app.jobs.classification import dataset  # noqa: F401 - registers it
from ensemble_plugins.io.resized import current_copies, keeping_copies

SMALL, LARGE = (500, 375), (4000, 3000)
AUGMENT = {"scale": (0.4, 1.0), "color_jitter": None}
RECIPE = Path(__file__).with_name("single_model.py")


def _write_photos(folder: Path, size: tuple[int, int], count: int, seed: int = 0) -> Path:
    """Write JPEG files with a camera's grain, which at 12 megapixels take about 3 MB each."""
    random = np.random.default_rng(seed)
    scene = np.asarray(Image.fromarray(astronaut()).resize(size, Image.Resampling.BICUBIC))
    grainy = (scene + random.integers(-6, 7, (*size[::-1], 1), np.int16)).clip(0, 255)
    for number in range(count):
        shifted = np.roll(grainy.astype(np.uint8), random.integers(size[::-1]), (0, 1))
        Image.fromarray(shifted).save(file := io.BytesIO(), "JPEG", quality=90)
        (folder / str(number % 4)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 4) / f"{number}.jpg").write_bytes(file.getvalue())
    return folder


def _read(batches: Iterable[Any], prepare: Any = None) -> None:
    for batch in batches:
        if prepare:
            prepare(batch)


def loaders(bench: Bench) -> Rows:
    """An epoch of normalised batches on the device, with the same workers and augmentation."""
    join_ranks(bench.device)
    normalise = Normalise({"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD})
    normalise.to(bench.device)
    shared = {"num_workers": bench.workers, "persistent_workers": bench.workers > 0}
    shared["pin_memory"] = bench.device != "cpu"
    each = max(1, bench.workers)
    cases = [("500 x 375", SMALL, 32, 8 * each), ("12 megapixels", LARGE, 4, 3 * each)]
    for name, size, batch, batches in [("small", SMALL, 4, 2)] if bench.small else cases:
        with tempfile.TemporaryDirectory() as scratch:
            data = _write_photos(Path(scratch, "data"), size, count := batch * batches)
            images = {"type": "ClassFolders", "data_root": str(data), "split": "all", "size": 224}
            settings = {"dataset": images | {"augment": AUGMENT}, "batch_size": batch, **shared}
            settings |= {"sampler": {"type": "DefaultSampler"}}
            settings |= {"collate_fn": {"type": "default_collate"}}
            peer = create_loader(
                create_dataset("", str(data)),
                224,
                batch,
                is_training=True,
                interpolation="bicubic",
                device=torch.device(bench.device),
                **AUGMENT,
                **shared,
            )
            with keeping_copies(Path(scratch)):
                ours, copies = build_loader(settings, 0, False), current_copies()

                def first_epoch(ours: Any = ours, copies: Any = copies) -> None:
                    for copy in [*copies.folder.iterdir()]:
                        copy.unlink()
                    _read(ours, normalise)

                first, theirs = bench.race([first_epoch, partial(_read, peer)], share=0.3)
                later, again = bench.race(
                    [partial(_read, ours, normalise), partial(_read, peer)], 0.3
                )
        for epoch, own, other in (("first epoch", first, theirs), ("later epochs", later, again)):
            rates = (f"{count / np.median(times):,.0f}" for times in (own, other))
            note = "{} images a second, and timm {}; {} workers".format(*rates, bench.workers)
            yield row(f"loader: {name}, {epoch}", own, other, note=note)


def whole_runs(bench: Bench) -> Rows:
    """Both commands start, take the same steps with an EMA and mixup, score once, and save."""
    size, epochs, count = (32, 1, 64) if bench.small else (bench.size, bench.epochs, 640)
    amp = optim_wrapper_type(load_config(str(RECIPE)), bench.device)
    dtype = {"BFloat16OptimWrapper": "bfloat16", "AmpOptimWrapper": "float16"}.get(str(amp))
    with tempfile.TemporaryDirectory() as scratch:
        _write_photos(Path(scratch, "data/train"), SMALL, count)
        _write_photos(Path(scratch, "data/test"), SMALL, count // 4, seed=1)
        ours = f"-m ensemble_plugins train {RECIPE} --data data --overwrite --device {bench.device}"
        ours += f" --cfg-options train_cfg.max_epochs={epochs}"
        for part in ("train", "test"):
            ours += f" {part}_dataloader.dataset.size={size}"
            ours += f" {part}_dataloader.num_workers={bench.workers}"
        theirs = f"{bench.timm_script.resolve()} --data-dir data --val-split test --model resnet18"
        theirs += f" --num-classes 4 --img-size {size} --epochs {epochs} --val-interval {epochs}"
        theirs += f" -b 32 -j {bench.workers} --device {bench.device} --channels-last --model-ema"
        theirs += " --opt adamw --opt-kwargs fused=True --lr 1e-3 --warmup-epochs 0 --clip-grad 5"
        theirs += " --scale 0.4 1 --color-jitter 0 --train-interpolation bicubic"
        theirs += " --mixup 0.2 --mixup-prob 0.5" + f" --amp --amp-dtype {dtype}" * bool(dtype)

        def run(command: str) -> None:
            subprocess.run(
                [sys.executable, *command.split()], cwd=scratch, check=True, capture_output=True
            )

        times = bench.race([partial(run, ours), partial(run, theirs)], warm_up=False)
    note = f"{epochs * (count // 32)} steps of 32 images at {size} px"
    yield row("a whole `train` of ResNet-18", times[0], times[1], note=note)
