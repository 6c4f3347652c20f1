"""Each shell snippet of the manual, run on a few images with arguments added to shorten it."""

import json
import os
import re
import shlex
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import metadata
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from benchmarks.suite import __main__ as suite
from benchmarks.suite.manifest import RESULTS

ROOT = Path(__file__).parents[1]
LOADERS = "train_dataloader", "test_dataloader"


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", page.read_text("utf-8").replace("\\\n", " "), re.DOTALL)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [(page.name, block) for page in PAGES for block in blocks(page)]
BLOCKS += [(page.name, "".join(blocks(page))) for page in sorted(ROOT.glob("docs/tutorials/*.md"))]
ONE_EPOCH = "train_cfg.max_epochs=1"
IMAGES = " ".join(f"{each}.dataset.size=32 {each}.num_workers=0" for each in LOADERS)
IMAGES += f" model.name=test_resnet model.pretrained=False {ONE_EPOCH}"
BOXES = (
    "model.backbone.model_name=test_resnet model.backbone.pretrained=False test_cfg.shares=[] "
    f"test_dataloader.dataset.pipeline.1.scale=(64,64) rivals=None {ONE_EPOCH}"
)
WINDOWS = (
    "train_dataloader.dataset.steps=2 train_dataloader.dataset.share=0.05 custom_hooks=[] "
    "train_dataloader.dataset.random_negatives=20 train_dataloader.dataset.min_face=24 "
    f"model.test_cfg.score_thr=1 model.test_cfg.scales_per_octave=1 {ONE_EPOCH}"
)
CLASSIFIER = "train_dataloader.batch_size=8 baseline.choose=None"
EMBEDDING = "choose=None model.trained_blocks=None train_dataloader.sampler.images=120"
SHORT = {
    "classification/demo": f"{ONE_EPOCH} baseline.choose=None",
    "classification/auto": f"model.pretrained=False {ONE_EPOCH} {CLASSIFIER}",
    "classification/ensemble_resnet18": f"{IMAGES} {CLASSIFIER}",
    "retrieval/bier_resnet18": f"{IMAGES} {EMBEDDING}",
    "retrieval/ensemble_resnet18": f"{IMAGES} {EMBEDDING}",
    "detection/acf_demo": WINDOWS,
    "detection/acf_grid_fddb": f"{WINDOWS} test_cfg.shares=[]",
    "detection/grid_retinanet_coco": f"{BOXES} train_dataloader.dataset.pipeline.2.scale=(64,64)",
    "detection/gfl": BOXES.replace(" rivals=None", ""),
    "detection/taught_atss": f"{BOXES} teachers=None",
}
XML = """<annotation><object><name>cell</name>
<bndbox><xmin>4</xmin><ymin>4</ymin><xmax>24</xmax><ymax>24</ymax></bndbox></object></annotation>"""
SCENES = {}


def scene(marker):
    """Name the function that runs the snippets which hold ``marker``. The first match runs it."""
    return lambda function: SCENES.setdefault(marker, function)


class Shell:
    def __init__(self, block, fixture):
        self.lines = [w for line in block.splitlines() if (w := shlex.split(line, comments=True))]
        self.fixture, self.cli = fixture, fixture("cli")

    def shortened(self, words):
        options = next((SHORT[word].split() for word in words if word in SHORT), [])
        if "--model" in words and options:
            words = [*words]
            words[words.index("--model") + 1] = "test_resnet"
        if "classification/auto" in words:
            self.fixture("untrained_candidates")
            words = [*words, "--candidate", "test_resnet:32"]
        if "compare" in words:
            words = [*words, "--seeds", "1", *["--tune", "1"] * ("--tune" in words)]
        return [*words, *["--cfg-options"] * bool(options), *options]

    def run(self):
        """Run every line, and return what the last one printed."""
        for program, *words in self.lines:
            assert program == "ensemble-plugins"
            printed = self.cli(*self.shortened(words))
        return printed

    def photos(self, folder):
        first = min(self.fixture("write_classes")(Path(folder), images=15).glob("*/*"))
        Image.open(first).save("photo.jpg")


@scene("srun")
def slurm(shell):
    pytest.skip("needs a Slurm cluster")


@scene("pip install")
def installing(shell):
    (extra,) = re.findall(r"\[(\w+)]", shell.lines.pop(0)[-1])
    assert extra in metadata("ensemble-plugins").get_all("Provides-Extra")
    make(shell)


@scene("git clone")
def tutorial(shell):
    """A few made-up images take the place of the download, at the paths that the page names."""
    del shell.lines[0]
    photo = next(Path(word) for word in shell.lines[-1] if word.endswith((".jpg", "/images")))
    if photo.parts[0] == "aquarium":
        write_boxes(shell, "aquarium/dataset/aquarium_pretrain")
    else:
        is_search = "search" in shell.lines[-1]
        data = "groceries/dataset" + "/train/Packages" * is_search
        shell.fixture("write_classes")(Path(data), classes=12 if is_search else 3, images=8)
    first = min(Path(photo.parts[0]).rglob("*.png"))
    for words in shell.lines:
        words[:] = [str(first) if word == str(photo) else word for word in words]
    assert first.name in shell.run()


@scene("make ")
def make(shell):
    """These install and run this very suite, so make only says what it would do."""
    for words in shell.lines:
        code = f"import subprocess; subprocess.run({[*words, '--dry-run']}, check=True)"
        assert ".venv/bin/" in shell.fixture("python")("-c", code, cwd=ROOT).stdout


@scene("--node-rank")
def two_machines(shell):
    shell.fixture("write_classes")(Path("DIR"), images=15)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def node(rank):
        values = {"$NODE": rank, "$HEAD": "127.0.0.1", "gpu": 1, "CONFIG": "classification/demo"}
        words = shell.shortened([values.get(word, word) for word in shell.lines[0][1:]])
        launcher = "-m", "torch.distributed.run", "--master-port", port
        shell.fixture("python")(*launcher, *words, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})

    with ThreadPoolExecutor() as pool:
        list(pool.map(node, (0, 1)))
    assert "accuracy" in json.loads(Path("run/metrics.json").read_text())


@scene("torchrun")
def two_ranks(shell):
    data = shell.fixture("write_classes")(Path("photos"), images=15)
    done = shell.fixture("torchrun")(*shell.shortened([*shell.lines[0][1:], "--data", data]))
    assert "accuracy" in json.loads(done.stdout)


@scene("benchmarks/speed")
def speed(shell):
    _, script, *words = shell.lines[0]
    short = "--small", "--seconds", 0, "--only", "losses"
    assert shell.fixture("python")(ROOT / script, *words, *short).stdout.count("\n| ") > 1


@scene("benchmarks.suite")
def committed_scores(shell):
    """Every run is recalled, which holds only while the scores are of today's recipes."""
    patch = shell.fixture("monkeypatch")
    patch.setattr(suite, "SPLITS", {})
    patch.setattr(suite, "PICTURE", Path("gain.png"))
    patch.setattr(suite, "keep_freed_memory", lambda: None)
    patch.setattr(suite, "PAGES", [Path(shutil.copy(page, ".")) for page in suite.PAGES])
    patch.setattr("ensemble_plugins.app.engine.compare.runs.train", None)
    shutil.copytree(RESULTS, "results")
    for folder in ("benchmarks", "configs"):
        Path(folder).symlink_to(ROOT / folder)
    for _, _, _, *words in shell.lines:
        for word in filter(lambda word: "=" in word, words):
            shell.fixture("write_classes")(Path(word.partition("=")[2]))
        patch.setattr("sys.argv", ["suite", *words, *["--results", "results"] * ("run" in words)])
        suite.main()
    assert Path("results.md").read_bytes() == (ROOT / "docs/results.md").read_bytes()


@scene("run train.py")
def timms_script(shell):
    """With the script of our own that makes the same calls: test_timm_scripts.py has timm's."""
    shell.fixture("write_classes")(Path("DIR"), classes=10, images=2)
    shutil.copyfile(ROOT / "tests/classification/host/small_train.py", "train.py")
    (run := Path("output/train/RUN")).mkdir(parents=True)
    training, export = (words[1:] for words in shell.lines)
    training.remove("--pretrained")
    short = "--img-size", 32, "--epochs", 1, "--output", run, "--model", "ensemble_test_resnet"
    shell.fixture("python")("-m", "ensemble_plugins", *training, *short)
    assert shell.cli.json(*export)["largest_difference"]["host"] < 1e-4


@scene("mmdet::train.py")
def mmdets_script(shell):
    Path("data/coco/annotations").mkdir(parents=True)
    image = {"id": 1, "file_name": "1.jpg", "width": 64, "height": 64}
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [8, 8, 40, 40], "area": 1600}
    labels = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "person"}]}
    for part in ("train2017", "val2017"):
        Path("data/coco", part).mkdir()
        Image.new("RGB", (64, 64)).save(f"data/coco/{part}/1.jpg")
        Path(f"data/coco/annotations/instances_{part}.json").write_text(json.dumps(labels))
    Path("my_config.py").write_text(shell.fixture("snippets")("mmdet.md")[2])
    training, export = (words[1:] for words in shell.lines)
    short = (
        "model.backbone.depth=18 model.backbone.init_cfg=None model.backbone.base_channels=4 "
        "model.backbone.stem_channels=4 model.neck.in_channels=[4,8,16,32] "
        "model.neck.out_channels=8 model.bbox_head.in_channels=8 model.bbox_head.feat_channels=8 "
        "train_dataloader.num_workers=0 train_dataloader.persistent_workers=False "
        "train_dataloader.dataset.pipeline.2.scale=(64,64) default_hooks.checkpoint.interval=12 "
        "test_dataloader.dataset.pipeline.1.scale=(64,64) val_cfg=None val_dataloader=None "
        "val_evaluator=None"
    )
    shell.fixture("python")("-m", "ensemble_plugins", *training, "--cfg-options", *short.split())
    assert shell.cli.json(*export)["largest_difference"]["host"] < 1e-4


@scene("detection/acf")
def faces(shell):
    shell.fixture("small_demos")("detection").rename("fddb")
    shutil.copyfile("fddb/originalPics/fold09_00.jpg", "photo.jpg")
    shell.run()
    assert Path("exported/acf_detector").is_dir()
    assert list(Path("drawn").iterdir())


def write_boxes(shell, folder):
    for image in [*shell.fixture("write_classes")(Path(folder), classes=1).glob("*/*")]:
        image.with_suffix(".xml").write_text(XML)


@scene("mmdet::rtmdet")
def fine_tuning(shell):
    """A narrow RTMDet starts at random and then teaches itself, so that nothing is downloaded."""
    write_boxes(shell, "my_boxes")
    training, comparing = (words[1:] for words in shell.lines)
    sizes = ["train_dataloader.dataset.pipeline." + k for k in ("2.scale", "3.crop_size", "6.size")]
    sizes += ["test_dataloader.dataset.pipeline." + key for key in ("1.scale", "2.size")]
    short = (
        "load_from=None model.backbone.init_cfg=None model.backbone.widen_factor=0.125 "
        "model.neck.in_channels=[32,64,128] model.neck.out_channels=16 "
        "model.bbox_head.in_channels=16 model.bbox_head.feat_channels=16"
    )
    brief = "--cfg-options", ONE_EPOCH, "ema=None"
    shell.cli(*training, *brief, *short.split(), *(f"{key}=(64,64)" for key in sizes))
    shell.cli(*comparing, "--seeds", 1, "--teacher", "run/final.pth", *brief)
    for arm, is_taught in ("ensemble", True), ("baseline", False):
        logs = Path("work_dirs").rglob(f"{arm}/seed0/*/*.log")
        assert any("loss_teachers" in log.read_text("utf-8") for log in logs) == is_taught


@scene("--model mobilenet")
def taught_classifier(shell):
    shell.fixture("tiny")("big")
    Path("data").rename("my_photos")
    Path("more_photos").mkdir()
    Image.effect_noise((32, 32), 50).save("more_photos/a.png")
    assert json.loads(shell.run())["teachers"]["unlabelled_images"] == 1


@scene("suggest")
def choosing(shell):
    shell.photos("photos")
    assert "accuracy" in json.loads(shell.run())


@scene("--int8")
def eight_bits(shell):
    shell.fixture("any_speed_up")
    shell.fixture("small_demos")("classification").rename("photos")
    shutil.copytree(shell.fixture("demo_run")("classification"), "run")
    assert json.loads(shell.run())["int8"]["method"]


@scene("posters/train.csv")
def several_labels(shell):
    shell.photos("posters")
    shutil.copytree("posters/class0", "new_posters")
    rows = [f"{p.relative_to('posters')},{p.parent.name};film" for p in Path().glob("posters/*/*")]
    Path("posters/train.csv").write_text("\n".join(["path,labels", *sorted(rows)]))
    assert json.loads(shell.run())["largest_difference"]["onnx"] < 1e-4
    assert "macro_f1" in json.loads(Path("run/metrics.json").read_text())


@scene("genres.txt")
def own_sigmoids(shell):
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), "weights.pth")
    Path("genres.txt").write_text("drama\nwestern\n")
    shell.run()
    assert "thresholds" in Path("exported/config.json").read_text()


@scene("Market-1501")
def people(shell):
    people = sorted(shell.fixture("write_classes")(Path("people"), classes=16, images=4).iterdir())
    for identity, folder in enumerate(people, 1):
        for camera, photo in enumerate(sorted(folder.iterdir()), 1):
            tested = "query" if camera == 1 else "bounding_box_test"
            part = Path("Market-1501-v15.09.15", "bounding_box_train" if identity > 4 else tested)
            part.mkdir(parents=True, exist_ok=True)
            Image.open(photo).save(part / f"{identity:04}_c{camera}s1_000001_00.jpg")
    assert json.loads(shell.run())["queries"] == 4


@scene("--format csv")
def predictions(shell):
    shell.fixture("tiny")()
    shell.photos("new_photos")
    assert json.loads(shell.run())["largest_difference"]["onnx"] < 1e-4


@scene("weights.pth")
def own_weights(shell):
    shell.photos("photos")
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), "weights.pth")
    Path("classes.txt").write_text("cat\ndog\n")
    assert json.loads(shell.run())["label"] in ("cat", "dog")


@scene("more_photos")
def taught_detector(shell):
    write_boxes(shell, "my_boxes")
    shell.photos("more_photos")
    Path("big").mkdir()
    shutil.copy(shell.fixture("demo_run")("detection") / "final.pth", "big")
    assert "coco/bbox_mAP" in json.loads(shell.run())


@scene("my_folder")
def own_boxes(shell):
    write_boxes(shell, "my_folder")
    shell.run()
    assert list(Path().rglob("report.html"))


@scene("ensemble-plugins merge")
def merge(shell):
    shell.fixture("tiny")("a")
    Path("data").rename("my_photos")
    for copy in "bc":
        shutil.copytree("a", copy)
    assert json.loads(shell.run())["largest_difference"]["host"] < 1e-4


@scene("catalogue")
def catalogue(shell):
    shell.fixture("write_classes")(Path("catalogue"), classes=12, images=4)
    shutil.copyfile("catalogue/class0/0.png", "query.jpg")
    assert json.loads(shell.run())["neighbours"][0]["path"].endswith("class0/0.png")


@scene("my_photos")
def compare(shell):
    shell.photos("my_photos")
    shell.run()
    assert list(Path().rglob("report.html"))


@scene("--data photos")
def from_photos_to_a_prediction(shell):
    shell.photos("photos")
    assert Path("photos", json.loads(shell.run())["label"]).is_dir()
    assert Path("run/report.html").exists()


@pytest.mark.parametrize(
    "block",
    [block for _, block in BLOCKS],
    ids=[f"{n}-{page}" for n, (page, _) in enumerate(BLOCKS)],
)
def test_the_snippet_runs(block, request):
    scenes = [run for marker, run in SCENES.items() if marker in block]
    assert scenes, "add a scene that runs this snippet"
    scenes[0](Shell(block, request.getfixturevalue))
