"""Long pictures and narrow ranges of values reach the network, in training and ever after."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.io.images import read_image, upright_rgb
from ensemble_plugins.retrieval import Gallery

OPTIONS = ["train_cfg.max_epochs=6", "test_dataloader.dataset.crop_share=pretrained"]


def write_thermal_strips(root, classes=2, images=18):
    """Strips of 4 to 1, with counts from 7,600 to 7,780. Only their ends tell the class."""
    random = np.random.default_rng(0)
    for label in range(classes):
        (root / str(label)).mkdir(parents=True)
        for number in range(images):
            counts = random.integers(7600, 7640, (16, 64))
            counts[:, :12] += 140 * label // (classes - 1)
            counts[:, -12:] += 140 * label // (classes - 1)
            Image.fromarray(counts.astype(np.uint16)).save(root / str(label) / f"{number}.png")


def test_a_classifier_sees_the_ends_of_thermal_strips_everywhere(cli, plain):
    write_thermal_strips(Path("strips"))
    given = plain[0], "--data", "strips"
    cli("train", *given, "--work-dir", "run", "--cfg-options", *OPTIONS)
    assert json.loads(Path("run/metrics.json").read_text())["accuracy"] == 1
    trained = Checkpoint.read("run/final.pth")
    assert trained.levels == pytest.approx([7600, 7779], abs=1)
    assert (trained.resizing["crop_mode"], trained.resizing["crop_share"]) == ("squash", 1)
    assert cli.json("test", *given, "run/final.pth")["accuracy"] == 1
    assert cli.json("export", "run/final.pth", "export")["levels"] == trained.levels
    for source in ("run/final.pth", "export"):
        model, paths = ensemble_plugins.load(source), ["strips/0/0.png", "strips/1/0.png"]
        records = model.predict([*paths, *map(Image.open, paths)])
        assert [record["label"] for record in records] == ["0", "1", "0", "1"]


def test_a_gallery_tells_thermal_strips_apart(cli, tiny):
    write_thermal_strips(Path("strips"), classes=4, images=4)
    tiny(job="retrieval", data="strips", options={"train_dataloader.sampler.images": 25})
    cli("index", "run/final.pth", "strips", "gallery")
    gallery, path = Gallery("gallery"), Path("strips/3/0.png")
    for query in (path, Image.open(path)):
        hits = gallery.search([query], k=16)[0]["neighbours"]
        assert {Path(hit["path"]).parent.name for hit in hits[:4]} == {"3"}
        assert hits[-1]["score"] < 0.9


def test_ordinary_photos_and_stated_settings_are_left_alone(tiny):
    tiny(options={"train_cfg.max_epochs": 0, "param_scheduler": None})
    assert "crop_mode" not in Checkpoint.read("run/final.pth").resizing
    write_thermal_strips(Path("strips"), images=6)
    options = {"test_dataloader.dataset.crop_mode": "center", "train_cfg.max_epochs": 0}
    options |= {"train_dataloader.dataset.levels": [0, 9000], "param_scheduler": None}
    tiny("stated", data="strips", options=options)
    trained = Checkpoint.read("stated/final.pth")
    assert (trained.resizing["crop_mode"], trained.levels) == ("center", [0, 9000])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_ten_bits_keep_all_their_greys_and_colours(tmp_path, name, channels):
    shown = torch.randint(256, (6, 8, 3)).numpy()[..., : min(channels, 3)]
    stored = np.dstack([4 * shown[..., ::-1], np.full((6, 8), 65535)])[..., :channels]
    cv2.imwrite(str(path := tmp_path / name), stored.astype(np.uint16))
    for image in (read_image(path, (0, 1020)), upright_rgb(Image.open(path), (0, 1020))):
        assert (np.asarray(image) == shown).all()


def test_a_detector_trains_and_predicts_on_the_range_of_its_images(cli, tiny, monkeypatch):
    from ensemble_plugins.app.jobs.detection.export import stock
    from ensemble_plugins.detection.data import dataset

    Path("scenes").mkdir()
    random, seen = np.random.default_rng(0), []
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "face"}]}
    for number in range(10):
        counts = random.integers(7600, 7781, (48, 48)).astype(np.uint16)
        Image.fromarray(counts).save(f"scenes/{number}.png")
        coco["images"] += [{"id": number, "file_name": f"{number}.png", "width": 48, "height": 48}]
        box = {"bbox": [8, 8, 24, 24], "category_id": 1}
        coco["annotations"] += [{"id": number, "image_id": number, **box}]
    Path("scenes/annotations.json").write_text(json.dumps(coco))

    def note(results, rgb, with_image=dataset.with_image):
        seen.append(np.ptp(rgb))
        return with_image(results, rgb)

    for module in (dataset, stock):
        monkeypatch.setattr(module, "with_image", note)
    options = ["train_cfg.max_epochs=1", "model.backbone.pretrained=False", "amp=False"]
    options += ["model.backbone.model_name=test_resnet", "train_dataloader.batch_size=4"]
    options += ["test_dataloader.dataset.pipeline.1.scale=(48,48)"]
    options += ["train_dataloader.dataset.pipeline.2.scale=(48,48)"]
    given = "detection/grid_retinanet_coco", "--data", "scenes", "--work-dir", "run"
    cli("train", *given, "--cfg-options", *options)
    trained = len(seen)
    cli("predict", "run/final.pth", "scenes/0.png")
    assert 10 <= trained < len(seen)
    assert min(seen) > 250
