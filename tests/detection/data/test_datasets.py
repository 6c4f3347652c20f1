"""COCO folders, WIDER FACE and COFW, from their files to a test result."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from ensemble_plugins.detection import CocoFolderDataset, WIDERFaceMetric, WIDERFaceTextDataset
from ensemble_plugins.io.boxes.coco import read_coco
from ensemble_plugins.io.faces.cofw import read_cofw
from ensemble_plugins.io.faces.fddb import bounding_boxes, read_folds

TINY = (
    *("train_cfg.max_epochs=1", "param_scheduler=None", "model.neck.out_channels=16"),
    *("model.bbox_head.in_channels=16", "model.bbox_head.feat_channels=16"),
    "train_dataloader.dataset.pipeline.2.scale=(64,64)",
    "test_dataloader.dataset.pipeline.1.scale=(64,64)",
    *("model.test_cfg.score_thr=0", "model.test_cfg.max_per_img=3"),
)


def write_coco(file, folder, count=10, names=("cat", "dog"), first_id=1):
    folder.mkdir(parents=True, exist_ok=True)
    content = {
        "categories": [{"id": first_id + i, "name": name} for i, name in enumerate(names)],
        "images": [{"id": i, "file_name": f"{i}.png"} for i in range(count)],
        "annotations": [  # the first image is empty
            {"image_id": i, "category_id": first_id, "bbox": [8, 4, 30, 40]}
            for i in range(1, count)
        ],
    }
    for i in range(count):
        Image.effect_noise((64, 64), 40).save(folder / f"{i}.png")
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
    return content


def records(dataset):
    return [dataset.get_data_info(index) for index in range(len(dataset))]


@pytest.mark.parametrize(
    ("file", "folder", "parts"),
    [
        ("{}.json", "{}", ("train", "test")),
        ("annotations/instances_{}.json", "{}", ("train2017", "val2017")),
        ("{}/_annotations.coco.json", "{}", ("train", "valid")),
        ("annotations/{}.json", "images/{}", ("train", "val")),
    ],
)
def test_coco_layouts_are_found_and_classes_match_by_name(tmp_path, file, folder, parts):
    train, test = ((tmp_path / file.format(p), tmp_path / folder.format(p)) for p in parts)
    write_coco(*train)
    write_coco(*test, count=2, names=("dog", "cat"), first_id=7)
    test[0].write_text("\ufeff" + test[0].read_text().replace(",", ",\r\n"), encoding="utf-8")
    empty, dog = records(CocoFolderDataset(str(tmp_path), "test"))
    assert empty["instances"] == []
    assert dog["instances"] == [{"bbox": [8, 4, 38, 44], "bbox_label": 1, "ignore_flag": 0}]
    assert Path(dog["img_path"]) == test[1] / "1.png"


def test_one_coco_file_is_cut_into_disjoint_splits(tmp_path):
    write_coco(tmp_path / "annotations.json", tmp_path / "images")
    splits = [records(CocoFolderDataset(str(tmp_path), s)) for s in ("train", "val", "test")]
    assert min(map(len, splits)) >= 2
    assert sum(map(len, splits)) == 10
    assert len({record["img_path"] for split in splits for record in split}) == 10


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[8, 4, 30, 40]", "[8, 4, -30, 40]", "annotation 1"),
        ('"image_id": 2', '"image_id": 99', "annotation 2"),
        ('"categories"', '"classes"', "not in COCO's format"),
        ('"images":', '\n"images"', "line 2"),
        ("3.png", "lost.png", "lost.png"),
    ],
)
def test_a_bad_coco_file_is_explained(tmp_path, old, new, message):
    file = tmp_path / "annotations.json"
    write_coco(file, tmp_path / "images")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        CocoFolderDataset(str(tmp_path), "train")


def test_a_coco_folder_trains_a_timm_backbone_and_exports(cli):
    from mmdet.apis import DetInferencer

    write_coco(Path("data/annotations.json"), Path("data/images"))
    backbone = "model.backbone.model_name=test_resnet", "model.backbone.pretrained=False"
    arguments = "--data", "data", "--cfg-options", *TINY, *backbone
    trained = cli.json("train", "detection/grid_retinanet_coco", "--work-dir", "run", *arguments)
    tested = cli.json("test", "detection/grid_retinanet_coco", "run/final.pth", *arguments)
    assert tested["coco/bbox_mAP"] == trained["coco/bbox_mAP"]
    cli("export", "run/final.pth", "export")
    assert "ensemble_plugins" not in Path("export/config.py").read_text()
    assert "ensemble_plugins" not in Path("export/timm_backbone.py").read_text()
    (ours,) = cli.lines("predict", "export/model.pth", "data/images/1.png")
    inferencer = DetInferencer(weights="run/final.pth", device="cpu", show_progress=False)
    (stock,) = inferencer("data/images/1.png")["predictions"]
    assert [each["score"] for each in ours["detections"]] == pytest.approx(stock["scores"])
    assert {each["label"] for each in ours["detections"]} <= {"cat", "dog"}

    write_coco(Path("data/annotations.json"), Path("data/images"), names=("dog", "cat"))
    error = cli.error(
        "test", "detection/grid_retinanet_coco", "run/final.pth", "--overwrite", *arguments
    )
    assert "same categories" in error


def write_widerface(root, part, images):
    """``images`` gives each picture's rows of x, y, width, height, invalid and occlusion."""
    (root / f"WIDER_{part}/images/e").mkdir(parents=True)
    (root / "wider_face_split").mkdir(exist_ok=True)
    lines = []
    for number, (picture, faces) in enumerate(images):
        picture.save(root / f"WIDER_{part}/images/e/{number}.png")
        rows = [f"{x} {y} {w} {h} 0 0 0 {bad} {level} 0 " for x, y, w, h, bad, level in faces]
        lines += [f"e/{number}.png", str(len(faces)), *(rows or ["0 " * 10])]
    listing = root / f"wider_face_split/wider_face_{part}_bbx_gt.txt"
    listing.write_text("\ufeff" + "\r\n".join(lines), encoding="utf-8")


@pytest.fixture
def widerface(tmp_path):
    faces = [(2, 2, 20, 25, 0, 2), (30, 30, 20, 25, 1, 0), (5, 5, 0, 9, 0, 0)]
    for part in ("train", "val"):
        picture = Image.effect_noise((64, 64), 40)
        write_widerface(tmp_path / "wider", part, [(picture, []), (picture, faces)])
    return tmp_path / "wider"


def test_the_widerface_config_trains_on_the_official_files(cli, widerface):
    options = *TINY, "model.backbone.init_cfg=None", "train_dataloader.num_workers=0"
    arguments = "--data", widerface, "--cfg-options", *options
    metrics = cli.json("train", "detection/grid_retinanet_widerface", *arguments)
    assert {"average_precision", "occlusion/heavy"} <= metrics.keys()
    assert "occlusion/none" not in metrics  # that level's one face is invalid


def test_widerface_precision_ignores_an_invalid_face(widerface):
    empty, crowd = records(WIDERFaceTextDataset(str(widerface), "test"))
    assert [face["ignore_flag"] for face in crowd["instances"]] == [0, 1]
    metric = WIDERFaceMetric()
    boxes = torch.tensor([[30.0, 30, 50, 55], [2, 2, 22, 27]])
    for record, scores in (empty, [0.9, 0.1]), (crowd, [0.8, 0.7]):
        found = {"bboxes": boxes, "scores": torch.tensor(scores), "labels": torch.zeros(2)}
        metric.process(None, [{**record, "pred_instances": found}])
    assert metric.evaluate(2) == {"average_precision": 0.5}


def write_cofw(path, images, boxes, hidden):
    """Write MATLAB 7.3's layout: axes reversed, a cell as references, pixels counted from 1."""
    with h5py.File(path, "w") as file:
        cells = [file.create_dataset(f"#refs#/{i}", data=v.T).ref for i, v in enumerate(images)]
        file.create_dataset("IsT", data=[cells], dtype=h5py.ref_dtype)
        file["bboxesT"] = np.hstack([boxes[:, :2] + 1, boxes[:, 2:] - boxes[:, :2]]).T
        flags = np.arange(29) < np.array(hidden)[:, None]
        file["phisT"] = np.hstack([np.full((len(images), 58), 20.0), flags]).T


def test_cofw_is_read_in_colour_and_in_grey(tmp_path):
    colour = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    boxes = np.array([[0.0, 1, 3, 2]] * 2)
    write_cofw(tmp_path / "cofw.mat", [colour, colour[..., 0]], boxes, [29, 0])
    first, second = read_cofw(tmp_path / "cofw.mat")
    assert (first.image == colour).all()
    assert (second.image == colour[..., :1].repeat(3, 2)).all()
    assert (first.box.tolist(), first.hidden, second.hidden) == ([0, 1, 3, 2], 1, 0)
    (tmp_path / "cofw.mat").write_text("<html>")
    with pytest.raises(ValueError, match="not COFW's test file"):
        read_cofw(tmp_path / "cofw.mat")


def test_the_same_faces_give_the_same_recall_as_widerface_and_as_cofw(cli, demo_run):
    run = demo_run("detection")
    scenes = read_folds(run / "data", [9])[:20]
    pictures = [Image.open(scene.path) for scene in scenes]
    boxes = np.concatenate([bounding_boxes(scene.ellipses) for scene in scenes]).round()
    large = (boxes[:, 2:] - boxes[:, :2] >= 32).all(1)
    rows = [[(*box[:2], *(box[2:] - box[:2]), 0, 2)] for box in boxes]
    write_widerface(Path("wider"), "val", zip(pictures, rows, strict=True))
    # A blank picture joins COFW's other faces, which a mix-up of the levels would show.
    images = [*map(np.asarray, pictures), np.zeros((96, 96), np.uint8)]
    write_cofw("cofw.mat", images, np.vstack([boxes, boxes[:1]]), [*(8 + large), 8])
    options = "test_cfg.shares=[]", "test_cfg.widerface=wider", "test_cfg.cofw=cofw.mat"
    options += ("test_cfg.fppi=1",)
    report = cli.json("test", "detection/grid_demo", run / "final.pth", "--cfg-options", *options)
    assert report["occlusion/widerface/heavy"] == report["occlusion/cofw/heavy"] > 0
    assert report["occlusion/cofw/other"] < 1


def test_a_coco_class_name_is_trimmed_and_never_blank(tmp_path):
    def classes(name):
        (tmp_path / "a.jpg").touch()
        content = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}
        content["categories"] = [{"id": 1, "name": name}]
        (tmp_path / "train.json").write_text(json.dumps(content))
        return read_coco(tmp_path, tmp_path / "train.json", "train")[1]

    assert classes(" café ") == ["café"]
    for blank in (None, " "):
        with pytest.raises(ValueError, match="give each a name"):
            classes(blank)


@pytest.mark.parametrize("alone", [True, False])
def test_an_ignored_object_is_never_shown_in_training(tmp_path, alone):
    content = write_coco(tmp_path / "train.json", tmp_path / "train", count=2)
    write_coco(tmp_path / "test.json", tmp_path / "test", count=2)
    number = 0 if alone else 1  # whose wanted box is [8, 4, 38, 44]
    crowd = {"image_id": number, "category_id": 1, "bbox": [30, 30, 30, 30], "iscrowd": 1}
    content["annotations"].append(crowd)
    (tmp_path / "train.json").write_text(json.dumps(content))
    steps = [{"type": "LoadImageFromFile"}]
    trained, scored = (
        CocoFolderDataset(str(tmp_path), "trainval", steps, test_mode=mode)[number]["img"]
        for mode in (False, True)
    )
    hidden = np.zeros((64, 64), bool)
    hidden[30:60, 30:60] = True
    hidden[4:44, 8:38] &= alone
    assert (trained == scored)[~hidden].all()
    assert len(np.unique(trained[hidden])) == 1 < len(np.unique(scored[hidden]))


def test_a_box_ends_at_the_edge_and_one_beyond_it_does_not_count(tmp_path):
    write_coco(tmp_path / "train.json", tmp_path / "train", count=2)
    content = write_coco(tmp_path / "test.json", tmp_path / "test", count=1)
    boxes = [[40, 4, 30, 40]] * 60 + [[70, 4, 30, 40]]
    content["annotations"] = [{"image_id": 0, "category_id": 1, "bbox": box} for box in boxes]
    (tmp_path / "test.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="1 of 61 boxes"):
        (record,) = records(CocoFolderDataset(str(tmp_path), "test"))
    counted = [each["bbox"] for each in record["instances"] if not each["ignore_flag"]]
    assert counted == [[40, 4, 64, 44]] * 60
