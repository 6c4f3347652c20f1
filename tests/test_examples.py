import json

import pytest

from tests.test_docs import OPTIONAL, ROOT, offline


@pytest.fixture
def score(python, tmp_path, write_classes):
    """Run an example with only its hosts, and return the score that it prints last."""
    for part in ("train", "val", "test", "extra"):
        write_classes(tmp_path / part, images=9)

    def run(name, hosts, *flags):
        code = offline((ROOT / "examples" / name).read_text("utf-8"))
        code = code.replace("Teachers(args.teacher", 'Teachers(timm.create_model("test_convnext")')
        flags = "--model", "test_resnet", "--size", 32, "--epochs", 3, *flags
        done = python(code, tmp_path, *flags, without=OPTIONAL - hosts, cwd=tmp_path)
        return float(done.stdout.split()[-1])

    return run


def test_the_plain_loop_learns_with_a_teacher_and_unlabelled_images(score):
    assert score("timm_loop.py", {"timm"}, "--teacher", "any", "--unlabelled", "extra") > 0.5


def test_lightning_learns(score):
    assert score("lightning_module.py", {"timm"}) > 0.5


def test_the_metric_learning_trainer_learns(score):
    assert score("pml_trainer.py", {"timm", "pytorch_metric_learning", "faiss"}) > 0.5


def test_mmdets_script_trains_the_config(python, tmp_path, photo, demo_run):
    (root := tmp_path / "data/coco/annotations").mkdir(parents=True)
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [8, 8, 32, 32], "area": 1024}
    image = {"id": 1, "file_name": "1.jpg", "width": 64, "height": 64}
    coco = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "person"}]}
    (root / "instances_train2017.json").write_text(json.dumps(coco))
    root.with_name("train2017").mkdir()
    photo(64, 64).save(root.with_name("train2017") / "1.jpg")
    options = [
        f"model.teachers=[{demo_run('classification') / 'final.pth'}]",
        "model.backbone.init_cfg=None",
        "train_dataloader.dataset.pipeline.2.scale=(64,64)",
        "train_dataloader.num_workers=0",
        "train_dataloader.persistent_workers=False",
        "train_cfg.max_epochs=1",
        *(f"val_{part}=None" for part in ("cfg", "dataloader", "evaluator")),
    ]
    command = "-m", "ensemble_plugins", "run", "mmdet::train.py", ROOT / "examples/mmdet_config.py"
    done = python(*command, "--work-dir", "run", "--cfg-options", *options, cwd=tmp_path)
    assert "loss_teachers" in done.stdout + done.stderr
    assert "loss_members" in done.stdout + done.stderr
    assert (tmp_path / "run/epoch_1.pth").is_file()
