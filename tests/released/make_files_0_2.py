"""Write files_0_2.zip: what release 0.2 stores, and the outputs that it gives for those files.

    PYTHONPATH=RELEASE python tests/released/make_files_0_2.py TIMM_CHECKOUT SCRATCH

RELEASE is a checkout of commit a18ee0a. What make_files.py says of paths and of failing tests holds
here too.
"""

import json
import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path
from unittest import mock

import make_files
import numpy as np
from ensemble_plugins.engine.config import load_config
from ensemble_plugins.engine.runner import ResumableHook
from make_files import COMMON, NARROW, RELEASE, RETINANET, SGD, command, records
from PIL import Image

from ensemble_plugins.cli import main
from ensemble_plugins.retrieval import Gallery

ARCHIVE = Path(__file__).resolve().with_name("files_0_2.zip")
NARROW_VIT = {"embed_dim": 8, "num_heads": 2, "depth": 3, "mlp_ratio": 1}
SMALL_IMAGES = {
    f"{loader}_dataloader.{key}": value
    for loader in ("train", "test")
    for key, value in {"dataset.size": 32, "num_workers": 0}.items()
}
RESNET = {"model.name": "test_resnet", "model.pretrained": False, "model.model_kwargs": NARROW}
VIT = RESNET | {"model.name": "test_vit", "model.model_kwargs": NARROW_VIT}
CLASSIFIER = SMALL_IMAGES | RESNET | {"train_dataloader.batch_size": 8, "train_cfg.max_epochs": 12}
CLASSIFIER |= {"optim_wrapper.optimizer": SGD | {"lr": 0.05}, "param_scheduler.0.end": 2}
EMBEDDER = SMALL_IMAGES | {
    "model.embedding_size": 12,
    "optim_wrapper.optimizer": SGD | {"lr": 0.002},
    "train_dataloader.batch_size": 10,
    "train_dataloader.sampler.images": 30,
}
ONE_RUN = EMBEDDER | {"choose": None, "merge": None, "model.trained_blocks": None}
ONE_RUN |= {"model.pretrained": False, "model.initialisation": "orthogonal"}
CAIT = {"model.name": "cait_xxs24_224", "model.model_kwargs": NARROW_VIT | {"depth": 1}}
TINY_VIT = {
    "model.name": "tiny_vit_5m_224",
    "model.model_kwargs": {"embed_dims": [8] * 4, "depths": [1, 1, 1, 2], "num_heads": [1] * 4},
    "model.model_kwargs.window_sizes": [2] * 4,
}
DETECTOR = RETINANET | {
    "model.backbone.model_name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.backbone.model_kwargs": NARROW,
    "test_cfg.shares": [],
}
RUNS = {
    "classifier": (
        "classification/ensemble_resnet18",
        "photos",
        CLASSIFIER | {"merge.members": 2, "merge.length": 0.25},
    ),
    "distilled": (
        "classification/distilled_resnet18",
        "photos",
        CLASSIFIER | VIT | {"merge.members": 2},
    ),
    "treenet": (
        "classification/demo",
        "photos",
        CLASSIFIER | {"validate": {"metric": "nll"}, "ema": True},
    ),
    "embedder": (
        "retrieval/bier_resnet18",
        "photos",
        EMBEDDER
        | RESNET
        | {"model.preprocessing": {"mean": (0.4, 0.5, 0.6), "std": (0.3, 0.2, 0.1)}}
        | {"model.trained_blocks": None, "merge.members": 2, "train_cfg.max_epochs": 4}
        | {"choose.model": {"_delete_": True, "dropped_blocks": [1], "pooling": ["auto", "stock"]}},
    ),
    "vit_embedder": (
        "retrieval/bier_dinov2_small",
        "photos",
        EMBEDDER | VIT | {"choose": None, "merge": None, "model.trained_blocks": 2},
    ),
    # The release pooled the wrong axis of TinyViT's blocks, and a patch as CaiT's class token.
    "tiny_vit_embedder": ("retrieval/bier_resnet18", "photos", ONE_RUN | TINY_VIT),
    "cait_embedder": ("retrieval/bier_resnet18", "photos", ONE_RUN | CAIT),
    "retinanet": (
        "detection/grid_retinanet_coco",
        "voc",
        DETECTOR | {"model.type": "GridDetector", "model.parts": {"blocks": 2}},
    ),
    "atss": ("detection/grid_atss_coco", "coco", DETECTOR | {"merge": {"members": 2}}),
    "acf": make_files.RUNS["acf"],
}
# The folder in which training is stopped, one epoch before that folder's end.
STOPPED = {"classifier": "member1", "treenet": "treenet", "embedder": "member1"}
STOPPED |= {"retinanet": "retinanet"}
VOC = (
    "<annotation><object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
    "<ymax>{}</ymax></bndbox></object></annotation>"
)


def write_data():
    make_files.write_data()
    shutil.copytree("coco/images", "voc")
    for box in json.loads(Path("coco/annotations.json").read_text())["annotations"]:
        (x, y, width, height), name = box["bbox"], ("even", "odd")[box["id"] % 2]
        Path(f"voc/{box['id']}.xml").write_text(VOC.format(name, x, y, x + width, y + height))
    for label in range(6):  # enough for a validation split
        colour = np.asarray(Image.open(f"photos/class{label}/0.png"))
        for number in range(6, 9):
            image = make_files.texture((20, 16), colour.mean((0, 1)).clip(40, 215).astype(int))
            make_files.save(image, f"photos/class{label}/{number}.png")
    rows = [f"photos/class{n % 6}/{n // 6}.png,{'café crème' if n % 2 else 7}" for n in range(12)]
    Path("catalogue.csv").write_text("\n".join(["path,label", *rows]), "utf-8")


def outputs_of(source):
    return records("predict", source, "queries")


def train_and_stop(name, *arguments):
    save_if_due = ResumableHook.after_train_epoch

    def stop(hook, runner):
        save_if_due(hook, runner)
        if Path(runner.work_dir).name == STOPPED[name] and runner.epoch == runner.max_epochs - 2:
            raise KeyboardInterrupt

    with mock.patch.object(ResumableHook, "after_train_epoch", stop):
        assert main(["train", *arguments]) == 130


def write_run(name):
    shipped, data, changes = RUNS[name]
    config = load_config(shipped)
    config.merge_from_dict(COMMON | changes)
    config.pop("demo_data", None)
    config.rivals = None
    Path(f"{name}.py").write_text(config.pretty_text)
    options, run = [f"{name}.py", "--data", data, "--work-dir"], Path("runs", name)
    command("train", *options, run)
    if name not in ("tiny_vit_embedder", "cait_embedder"):
        command("export", run / "final.pth", f"exports/{name}")
    if name in STOPPED:
        train_and_stop(name, *options, f"stopped/{name}")
    return {"data": data, "outputs": outputs_of(run / "final.pth")}


def write_merges():
    """Merge two members of a run with the command, with and without data."""
    found = {}
    for name, run, data in (("averaged", "embedder", []), ("greedy", "classifier", ["photos"])):
        members = sorted(Path("runs", run).glob("stages/member*/final.pth"))
        command("merge", *members, "--work-dir", f"merges/{name}", *["--data"] * len(data), *data)
        checkpoint = f"merges/{name}/final.pth"
        command("export", checkpoint, f"exports/{name}")
        found[name] = {"checkpoint": checkpoint, "outputs": outputs_of(checkpoint)}
    return found


def write_timms_checkpoint(checkout):
    for split in ("train", "validation"):
        shutil.copytree("photos", f"split/{split}")
    flags = (
        "--data-dir split --num-classes 6 --img-size 32 --device cpu --workers 1 --batch-size 8 "
        "--epochs 4 --warmup-epochs 0 --lr 0.05 --output . --experiment timm --checkpoint-hist 1 "
        "--model ensemble_test_resnet --model-ema --model-ema-decay 0.5 --model-kwargs members=3"
    )
    keywords = [f"{key}={value}" for key, value in NARROW.items()]
    make_files.run_script(checkout / "train.py", *flags.split(), *keywords)
    shutil.copyfile("timm/last.pth.tar", "timm.pth.tar")
    for folder in ("split", "timm"):
        shutil.rmtree(folder)
    command("export", "timm.pth.tar", "exports/timm")
    return {"timm": {"checkpoint": "timm.pth.tar", "outputs": outputs_of("timm.pth.tar")}}


def state_of(index):
    gallery = Gallery(index)
    labels = {str(path): label for path, label in gallery.labels.items()}
    return {"labels": labels, "search": records("search", index, "queries", "-k", 3)}


def write_indexes():
    """Return each index's state, and then its state after each `restore` of a full round."""
    model = "runs/embedder/final.pth"
    command("index", model, "photos", "indexes/edited")
    Gallery("indexes/edited").add(["queries/tall.png"], labels=["oat milk"])
    command("index", model, "voc/2.jpg", "indexes/edited", "--add")
    Gallery("indexes/edited").remove(["photos/class0/1.png"])
    command("index", model, "catalogue.csv", "indexes/listed", "--factory", "HNSW8")
    command("index", model, "photos", "indexes/compressed", "--factory", "IVF2,SQ8")
    command("index", model, "queries", "indexes/compressed", "--add")
    command("index", "runs/vit_embedder/final.pth", "photos", "indexes/kept")
    command("index", model, "catalogue.csv", "indexes/kept")
    command("index", model, "photos/class5", "indexes/kept")
    found = {index.name: [state_of(index)] for index in sorted(Path("indexes").iterdir())}
    copy = shutil.copytree("indexes/kept", "copy")
    for _ in range(2):
        command("restore", copy)
        found["kept"].append(state_of(copy))
    shutil.rmtree(copy)
    return found


def manual():
    """Return our command lines in the README and the docs, and the names of the configs."""
    pages = RELEASE / "README.md", *sorted(RELEASE.glob("docs/*.md"))
    blocks = re.findall(r"```sh\n(.*?)```", "".join(p.read_text("utf-8") for p in pages), re.DOTALL)
    text = "".join(blocks).replace("\\\n", " ")
    lines = re.findall(r"(?:^ensemble-plugins|-m ensemble_plugins) (.*)", text, re.MULTILINE)
    configs = sorted(RELEASE.glob("configs/[!_]*/*.py"))
    return {
        "command_lines": [shlex.split(line, comments=True) for line in lines],
        "configs": [f"{path.parent.name}/{path.stem}" for path in configs],
    }


def is_kept(path):
    """Leave out a finished run's stages too, which the manual says may be deleted."""
    return make_files.is_kept(path) and not (path.parts[0] == "runs" and "stages" in path.parts)


if __name__ == "__main__":
    checkout, scratch = (Path(argument).absolute() for argument in sys.argv[1:])
    scratch.mkdir()
    os.chdir(scratch)
    write_data()
    expected = {"folder": str(scratch), "runs": {name: write_run(name) for name in RUNS}}
    expected["hosts"] = write_merges() | write_timms_checkpoint(checkout)
    expected |= {"indexes": write_indexes(), **manual()}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_LZMA) as archive:
        for path in filter(is_kept, sorted(Path().rglob("*"))):
            archive.write(path)
