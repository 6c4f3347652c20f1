"""Write files.zip: what the first release stores, and the outputs that it gives for those files.

    PYTHONPATH=RELEASE python tests/released/make_files.py TIMM_CHECKOUT SCRATCH

RELEASE is a checkout of commit 7d6d9f7. The files name SCRATCH, a new folder, and an exported
program names the source files that it was traced from, so keep all of these at neutral paths.
The archive stands for users' files: when a test fails, mend the code and leave the archive alone.
"""

import io
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from ensemble_plugins.engine.config import load_config
from ensemble_plugins.engine.runner import ResumableHook
from PIL import Image, ImageDraw

import ensemble_plugins
from ensemble_plugins.classification import EnsembleTask, job, member_outputs, wrap
from ensemble_plugins.cli import main
from ensemble_plugins.retrieval import BIEREmbedder

RELEASE = Path(ensemble_plugins.__file__).parents[1]
ARCHIVE = Path(__file__).resolve().with_name("files.zip")
NARROW = {"channels": (8, 8, 4, 12), "stem_width": 4}
RANDOM = np.random.default_rng(0)

# Each is saved whole, so that it means the same whatever becomes of the shipped configs.
SGD = {"_delete_": True, "type": "SGD", "lr": 0.02, "momentum": 0.9}
COMMON = {"amp": False, "checkpoint_seconds": 0, "train_cfg.max_epochs": 2}
# Long enough for the scores to depend on the image.
SCHEDULE = {"train_dataloader.batch_size": 8, "train_cfg.max_epochs": 12}
CLASSIFIER = SCHEDULE | {"model.model_kwargs": NARROW}
RETINANET = {
    "model.neck.out_channels": 8,
    "model.bbox_head.in_channels": 8,
    "model.bbox_head.feat_channels": 8,
    "model.bbox_head.stacked_convs": 1,
    "model.bbox_head.norm_cfg.num_groups": 2,
    "model.test_cfg.score_thr": 0.001,
    "model.test_cfg.max_per_img": 3,
    "optim_wrapper.optimizer": SGD,
    "param_scheduler.0.end": 2,
    "train_dataloader.batch_size": 4,
    "train_dataloader.dataset.pipeline": [
        {"type": name} for name in ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs")
    ],
    "test_dataloader.dataset.pipeline.1.scale": (96, 96),
}
RUNS = {
    "classifier": ("classification/demo", "photos", CLASSIFIER),
    "treenet": (
        "classification/demo",
        "photos",
        CLASSIFIER
        | {"model.ensemble": {"members": 2, "branch_after": "layer2", "diversity": "adversarial"}},
    ),
    "windows": (
        "classification/quick_cifar",
        "photos",
        SCHEDULE | {"model.model_kwargs.width": 0.03},
    ),
    "embedder": (
        "retrieval/demo",
        "photos",
        {
            "model.model_kwargs": NARROW,
            "model.embedding_size": 12,
            "model.loss.diversity": "adversarial",
            "optim_wrapper.optimizer": SGD | {"lr": 0.002},
            "train_dataloader.batch_size": 10,
            "train_dataloader.sampler.images": 30,
        },
    ),
    "retinanet": (
        "detection/demo",
        "faces",
        RETINANET
        | {"model.backbone.base_channels": 2, "model.backbone.stem_channels": 2}
        | {"model.neck.in_channels": [4, 8], "model.bbox_head.grid.deep_supervision": True},
    ),
    "coco": (
        "detection/grid_retinanet_coco",
        "coco",
        RETINANET
        | {"model.backbone.model_name": "test_resnet", "model.backbone.pretrained": False}
        | {"model.backbone.model_kwargs": NARROW},
    ),
    "acf": (
        "detection/acf_demo",
        "faces",
        {
            "model.backbone.widths": (4, 4),
            "model.refiner.widths": (4, 4, 4),
            "model.refiner.hidden": 8,
            "model.test_cfg.bfloat16": False,
            "model.test_cfg.score_thr": 0.05,
            "train_dataloader.dataset.steps": 10,
            "train_dataloader.dataset.random_negatives": 50,
            "custom_hooks": [],
        },
    ),
}
COMPARED = {"classifier": ["--tune", "2"], "embedder": [], "retinanet": []}
WRAPPED = [
    {"shares": [1, 2, 3], "overlap": 0.5, "ensemble_weight": 0.5},
    {"diversity": "adversarial", "diversity_layers": ["layer2"], "supervised_layers": ["layer3"]},
    {"diversity": "disagreement", "diversity_layers": ["layer3"], "bagging": True},
    {"diversity": "negative_correlation", "objective": "mean_probabilities"},
    {"diversity": "absolute_correlation", "objective": "multiple_choice", "branch_after": "input"},
    {"objective": "distillation", "branch_after": "layer2", "diversity_layers": ["layer1"]},
]


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        assert main([str(argument) for argument in arguments]) == 0, arguments
    return out.getvalue()


def records(*arguments):
    return [json.loads(line) for line in command(*arguments).splitlines()]


def run_script(*arguments):
    subprocess.run([sys.executable, "-m", "ensemble_plugins", "run", *arguments], check=True)


def texture(size, colour=128):
    coarse = (colour + RANDOM.integers(-40, 40, (6, 6, 3))).astype(np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save(image, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name)


def scene(size):
    """Return a picture of one bright ellipse, and its box."""
    image, height = texture(size, 70), int(RANDOM.integers(32, 48))
    box = [int(RANDOM.integers(side - height)) for side in size] + [round(0.8 * height), height]
    ImageDraw.Draw(image).ellipse((*box[:2], box[0] + box[2], box[1] + box[3]), fill="wheat")
    return image, box


def write_data():
    for label in range(6):
        colour = RANDOM.integers(40, 215, 3)
        for number in range(6):
            save(texture((20, 16), colour), f"photos/class{label}/{number}.png")
    images, boxes = [], []
    for fold in range(1, 11):
        lines = []
        for number in (2 * fold, 2 * fold + 1):
            image, (x, y, width, height) = scene((96, 96))
            save(image, f"faces/originalPics/{number}.jpg")
            save(image, f"coco/images/{number}.jpg")
            ellipse = height / 2, width / 2, math.pi / 2, x + width / 2, y + height / 2, 1
            lines += [str(number), "1", " ".join(map(str, ellipse))]
            images += [{"id": number, "file_name": f"{number}.jpg", "width": 96, "height": 96}]
            box = {"bbox": [x, y, width, height], "area": width * height, "iscrowd": 0}
            boxes += [{"id": number, "image_id": number, "category_id": 1 + number % 2, **box}]
        listing = Path(f"faces/FDDB-folds/FDDB-fold-{fold:02d}-ellipseList.txt")
        listing.parent.mkdir(exist_ok=True)
        listing.write_text("\n".join(lines) + "\n")
    categories = [{"id": 1, "name": "even"}, {"id": 2, "name": "odd"}]
    content = {"images": images, "annotations": boxes, "categories": categories}
    Path("coco/annotations.json").write_text(json.dumps(content))
    for name, size in (("wide", (83, 60)), ("tall", (64, 91))):
        save(scene(size)[0], f"queries/{name}.png")


def outputs_of(checkpoint, name):
    if name != "embedder":
        # The release cannot build a TreeNet without gradients, so its `predict` needs this help.
        with mock.patch.object(job, "load_trained", torch.enable_grad()(job.load_trained)):
            return records("predict", checkpoint, "queries")
    command("embed", checkpoint, "queries", "queries.npz")
    vectors = np.load("queries.npz")["vectors"].tolist()
    Path("queries.npz").unlink()
    return vectors


def stop_before_the_last_epoch(*arguments):
    save_if_due = ResumableHook.after_train_epoch

    def stop(hook, runner):
        save_if_due(hook, runner)
        if runner.epoch == runner.max_epochs - 2:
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
    found = {"data": data, "outputs": outputs_of(run / "final.pth", name)}
    if name != "treenet":
        command("export", run / "final.pth", f"exports/{name}")
    if name in COMPARED:
        found["compare"] = ["--seeds", "1", *COMPARED[name]]
        command("compare", *options, f"comparisons/{name}", *found["compare"])
        stop_before_the_last_epoch(*options, f"stopped/{name}")
    return found


def write_hosts_checkpoints(checkout):
    for split in ("train", "validation"):
        shutil.copytree("photos", f"split/{split}")
    settings = {"members": 3, "diversity": "adversarial", **NARROW}
    flags = (
        "--data-dir split --num-classes 6 --img-size 32 --device cpu --workers 1 --batch-size 8 "
        "--epochs 8 --warmup-epochs 0 --lr 0.05 --output . --experiment timm --checkpoint-hist 1 "
        "--mean 0.4 0.5 0.6 --std 0.3 0.2 0.1 --model ensemble_test_resnet "
        "--model-ema --model-ema-decay 0.5"
    )
    keywords = [f"{key}={value}" for key, value in settings.items()]
    run_script(checkout / "train.py", *flags.split(), "--model-kwargs", *keywords)
    shutil.copyfile("timm/last.pth.tar", "timm.pth.tar")

    config = load_config("retinanet.py")
    for loader in (config.train_dataloader, config.test_dataloader):
        loader.dataset.data_root = "faces"
    config.pop("job")
    Path("for_mmdet.py").write_text(config.pretty_text)
    run_script("mmdet::train.py", "for_mmdet.py", "--work-dir", "mmdet")
    shutil.copyfile("mmdet/epoch_2.pth", "mmdet.pth")
    for folder in ("split", "timm", "mmdet"):
        shutil.rmtree(folder)
    Path("for_mmdet.py").unlink()

    found = {}
    for name, checkpoint in (("timm", "timm.pth.tar"), ("mmdet", "mmdet.pth")):
        command("export", checkpoint, f"exports/{name}")
        found[name] = {"checkpoint": checkpoint, "outputs": outputs_of(checkpoint, name)}
    return found


def write_gallery():
    model, found = "runs/embedder/final.pth", {}
    command("embed", model, "photos", "photos.npz")
    for name, factory in (("flat", "Flat"), ("compressed", "IVF2,SQ8")):
        command("index", model, "photos", f"indexes/{name}", "--factory", factory)
        found[name] = records("search", f"indexes/{name}", "queries", "-k", 3)
    return found


def write_state_dicts():
    """Write what users save from loops of their own."""
    torch.manual_seed(0)
    embedder, features = BIEREmbedder((3, 5), (4, 6)), torch.randn(5, 8)
    torch.save(embedder.state_dict(), "bier.pth")
    command("export", "bier.pth", "exports/bier")
    images, labels, models = torch.randn(6, 3, 16, 16), torch.arange(6) % 3, []
    for settings in WRAPPED:
        model = wrap(timm.create_model("test_resnet", num_classes=3, **NARROW), 3, **settings)
        for parameter in model.eval().parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        with torch.no_grad():
            outputs = EnsembleTask(model)(images, labels, torch.arange(6))
            outputs["each"] = member_outputs(model, images).members
        models.append({"settings": settings, "weights": model.state_dict(), "outputs": outputs})
    content = {"features": features, "vectors": embedder(features).detach(), "model_kwargs": NARROW}
    torch.save({**content, "images": images, "labels": labels, "models": models}, "own_loop.pth")


def write_manual():
    """Copy each block of Python, and each of our command lines, from the README and the docs."""
    lines = []
    Path("snippets").mkdir()
    for page in (RELEASE / "README.md", *sorted(RELEASE.glob("docs/*.md"))):
        blocks = re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        for number, code in enumerate(code for kind, code in blocks if kind == "python"):
            Path(f"snippets/{page.stem}{number}.py").write_text(code, "utf-8")
        for kind, code in blocks:
            for line in code.replace("\\\n", " ").splitlines() if kind == "sh" else ():
                if ours := re.search(r"(?:^ensemble-plugins|-m ensemble_plugins) (.*)", line):
                    lines.append(shlex.split(ours[1], comments=True))
    return lines


def is_kept(path):
    """Leave out what describes the machine, and what nothing reads again."""
    unread = path.suffix in (".log", ".html", ".pyc") or path.parts[-2:] == (
        "vis_data",
        "config.py",
    )
    return path.is_file() and not unread


if __name__ == "__main__":
    checkout, scratch = (Path(argument).absolute() for argument in sys.argv[1:])
    scratch.mkdir()
    os.chdir(scratch)
    write_data()
    expected = {"folder": str(scratch), "runs": {name: write_run(name) for name in RUNS}}
    expected |= {"hosts": write_hosts_checkpoints(checkout), "searches": write_gallery()}
    write_state_dicts()
    expected["command_lines"] = write_manual()
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_LZMA) as archive:
        for path in filter(is_kept, sorted(Path().rglob("*"))):
            archive.write(path)
