import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import set_data_root
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.export.stock import trained_detector
from ensemble_plugins.detection import FDDBDataset

RUN_EXPORT = """
import json, mmengine, torch
mmengine.Config.fromfile("export/config.py")
from mmdet.apis import DetInferencer, init_detector
detector = init_detector("export/config.py", "export/model.pth", device="cpu")
assert type(detector.bbox_head).__name__ == "RetinaHead"
images, expected = torch.load("expected.pt")
torch.testing.assert_close(detector(images), expected, atol=1e-4, rtol=0)
found = DetInferencer(weights="export/model.pth", device="cpu", show_progress=False)(sys.argv[1])
print(json.dumps(found["predictions"][0]))
"""


@pytest.fixture
def model(demo_run):
    return demo_run("detection") / "final.pth"


@pytest.fixture
def image(model):
    return model.parent / "data/originalPics/fold09_00.jpg"


def test_the_demo_learns_and_test_repeats_its_score(cli, model):
    trained = json.loads((model.parent / "metrics.json").read_text())
    assert cli.json("test", "detection/grid_demo", model) == trained
    assert trained["tpr@100"] > 0.3


def test_a_checkpoint_is_tested_whatever_block_size_the_config_now_has(cli, model):
    options = "--cfg-options", "model.bbox_head.grid.block_size=1", "test_cfg.shares=[]"
    scores = cli.json(
        "test", "detection/grid_demo", model, "--data", model.parent / "data", *options
    )
    trained = json.loads((model.parent / "metrics.json").read_text())
    assert scores["tpr@0.1fppi"] == trained["tpr@0.1fppi"]


def test_the_export_loads_in_stock_mmdet(cli, python, model, image):
    cli("export", model, "export", "--onnx")
    images = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        torch.save((images, trained_detector(Checkpoint.read(model))(images)), "expected.pt")
    done = python(RUN_EXPORT, image, without=["ensemble_plugins"])
    stock = json.loads(done.stdout.splitlines()[-1])
    (ours,) = cli.lines("predict", model, image, "--draw", "drawn")
    assert ours["detections"][0]["box"] == pytest.approx(stock["bboxes"][0], abs=0.01)
    assert ours["detections"][0]["score"] == pytest.approx(stock["scores"][0], abs=1e-4)


def test_mmdets_inferencer_reads_our_checkpoint(model, image):
    from mmdet.apis import DetInferencer

    inferencer = DetInferencer(weights=str(model), device="cpu", show_progress=False)
    assert inferencer(str(image))["predictions"][0]["scores"]


def test_mmdets_own_trainer_follows_the_grid_loss_a_teacher_and_muon(cli, python, model):
    config = load_config("detection/grid_demo", ["train_cfg.max_epochs=1"])
    config.train_dataloader.dataset.indices = config.test_dataloader.dataset.indices = 16
    set_data_root(config, model.parent / "data")
    config.model.update(type="TaughtDetector", student={"type": "RetinaNet"}, teachers=[str(model)])
    config.optim_wrapper.optimizer = {"type": "ConvMuon", "lr": 2e-3}
    config.dump("config.py")
    offsets = []
    for weight in (0, 1):
        options = (
            "--work-dir",
            f"run{weight}",
            "--cfg-options",
            f"model.bbox_head.grid.weight={weight}",
        )
        done = python("-m", "ensemble_plugins", "run", "mmdet::train.py", "config.py", *options)
        assert "loss_teachers" in done.stdout
        offsets.append(
            Checkpoint.read(f"run{weight}/epoch_1.pth").state_dict["bbox_head.grid.offsets"]
        )
    assert [bool(offset.any()) for offset in offsets] == [False, True]
    cli("merge", "run0/epoch_1.pth", "run1/epoch_1.pth", "--work-dir", "merged")
    mean = Checkpoint.read("merged/final.pth").state_dict["bbox_head.grid.offsets"]
    assert mean.allclose(offsets[1] / 2)
    shutil.copyfile("run1/epoch_1.pth", "renamed.pth")
    tested = python("-m", "ensemble_plugins", "run", "mmdet::test.py", "config.py", "renamed.pth")
    assert "tpr@0.1fppi" in tested.stdout
    assert cli.json("export", "run1/epoch_1.pth", "export")["largest_difference"]["host"] < 1e-4


def test_boxes_refer_to_the_upright_picture(cli, model, image):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.open(image).crop((0, 0, 96, 88))
    upright.save("upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    first, second = cli.lines("predict", model, "upright.png", "turned.png")
    assert first["detections"] == second["detections"] != []


def test_a_truncated_test_image_is_named(cli, model):
    shutil.copytree(model.parent / "data", "data")
    path = Path("data/originalPics/fold10_03.jpg")
    path.write_bytes(path.read_bytes()[:-300])
    assert path.name in cli.error("test", "detection/grid_demo", model, "--data", "data")


def test_a_rank_without_boxes_does_not_stall_the_other(cli, torchrun, small_demos):
    small_demos("detection").rename("data")
    for fold in range(2, 9):
        listing = Path(f"data/FDDB-folds/FDDB-fold-0{fold}-ellipseList.txt")
        listing.write_text("".join(f"fold0{fold}_0{number}\n0\n" for number in range(9)))
    options = "train_cfg.max_epochs=1", "train_dataloader.batch_size=1", "test_cfg.shares=[]"
    arguments = (
        "detection/grid_demo",
        "--data",
        "data",
        "--work-dir",
        "run",
        "--cfg-options",
        *options,
    )
    torchrun("-m", "ensemble_plugins", "train", *arguments)
    weights = Checkpoint.read("run/final.pth").state_dict
    assert all(weight.isfinite().all() for weight in weights.values())


def test_all_of_fddb_is_read(real_data):
    parts = [FDDBDataset(str(real_data("fddb")), split) for split in ("train", "val", "test")]
    records = [part.get_data_info(index) for part in parts for index in range(len(part))]
    assert (len(records), sum(len(record["instances"]) for record in records)) == (2845, 5171)
