"""Write files_0_3.zip: what release 0.3 stores, and the outputs that it gives for those files.

    PYTHONPATH=RELEASE python tests/released/make_files_0_3.py SCRATCH

RELEASE is a checkout of commit 7bc0e25. What make_files.py says of paths and of failing tests holds
here too.
"""

import importlib
import json
import os
import sys
import zipfile
from pathlib import Path

import timm
import torch
from ensemble_plugins.engine import config, runner
from ensemble_plugins.engine.config.loading import load_config
from ensemble_plugins.engine.runner.hooks.saving import ResumableHook

from ensemble_plugins import classification

# The earlier scripts import these from where their own releases had them.
config.load_config, runner.ResumableHook, classification.job = load_config, ResumableHook, None
earlier = importlib.import_module("make_files_0_2")

ARCHIVE = Path(__file__).resolve().with_name("files_0_3.zip")
FIXED = {"choose": None, "model.trained_blocks": None, "model.dropped_blocks": 1}
earlier.RUNS = {
    "treenet": earlier.RUNS["treenet"],
    "classifier": (
        "classification/ensemble_resnet18",
        "photos",
        earlier.CLASSIFIER | {"teachers": None, "model.ensemble.teacher_widths": [4]},
    ),
    "embedder": (
        "retrieval/bier_resnet18",
        "photos",
        earlier.EMBEDDER | earlier.RESNET | FIXED | {"train_cfg.max_epochs": 4},
    ),
    "vit_embedder": earlier.RUNS["vit_embedder"],
    "retinanet": earlier.RUNS["retinanet"],
    "atss": (
        "detection/taught_atss",
        "coco",
        earlier.DETECTOR | {"teachers": ["exports/treenet"], "model.whole_size": 96},
    ),
}
earlier.STOPPED = {name: name for name in ("classifier", "embedder")}


def command(*arguments, run=earlier.command):
    """Since this release, an update replaces a gallery's images only with ``--prune``."""
    return run(*arguments, *["--prune"] * ("indexes/kept" in arguments))


earlier.command = command


def write_state_dict():
    """Write what a user saves of a model that was wrapped with the defaults."""
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3, **earlier.NARROW)
    model, images = classification.wrap(network).eval(), torch.randn(2, 3, 16, 16)
    content = {"weights": model.state_dict(), "model_kwargs": earlier.NARROW, "images": images}
    torch.save({**content, "logits": model(images).detach()}, "own_loop.pth")


if __name__ == "__main__":
    (scratch := Path(sys.argv[1]).absolute()).mkdir()
    os.chdir(scratch)
    earlier.write_data()
    runs = {name: earlier.write_run(name) for name in earlier.RUNS}
    expected = {"folder": str(scratch), "runs": runs, "hosts": {}}
    expected |= {"indexes": earlier.write_indexes(), **earlier.manual()}
    write_state_dict()
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_LZMA) as archive:
        for path in filter(earlier.is_kept, sorted(Path().rglob("*"))):
            archive.write(path)
