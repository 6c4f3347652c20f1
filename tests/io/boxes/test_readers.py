"""Boxes, paths and file names that each reader must get right."""

import json

import pytest
from PIL import Image

from ensemble_plugins.io.boxes.folders import read_box_folder
from ensemble_plugins.io.rows import read_text

NAMES = "names: [dog]\n"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.effect_noise((200, 100), 40).save(path)
    else:
        path.write_text(text)


def write_coco(file, folder, names="a", bbox=(60, 46, 80, 8), **more):
    for name in names:
        if not (folder / f"{name}.png").exists():
            write(folder / f"{name}.png")
    images = [{"id": n, "file_name": f"{n}.png", "width": 200, "height": 100} for n in names]
    boxes = [{"image_id": name, "category_id": 1, "bbox": bbox, **more} for name in names]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "dog"}]}
    write(file, json.dumps(content))


def write_voc(root, name, corners, more=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    size = "<size><width>200</width><height>100</height></size>"
    text = f"{size}<object><name>dog</name><bndbox>{box}</bndbox>{more}</object>"
    write(root / f"{name}.xml", f"<annotation>{text}</annotation>")
    write(root / f"{name}.png")


def write_yolo(root, name, part="train", row="0 .5 .5 .4 .08"):
    write(root / f"images/{part}/{name}.png")
    write(root / f"labels/{part}/{name}.txt", row)


def boxes(source):
    images = read_box_folder(source).parts["train"]
    return [value for image in images for each in image.objects for value in each.box]


def stems(source):
    parts = read_box_folder(source).parts
    return {part: "".join(image.path.stem for image in images) for part, images in parts.items()}


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [(0, [60, 46, 140, 54]), (45, [68.89, 18.89, 131.11, 81.11]), (270, [96, 10, 104, 90])],
)
def test_a_box_that_cvat_turned_gives_the_box_around_it(tmp_path, degrees, expected):
    write_coco(tmp_path / "c/train.json", tmp_path / "c", attributes={"rotation": degrees})
    attribute = f"<attribute><name>rotation</name><value>{degrees}.0</value></attribute>"
    write_voc(tmp_path / "v", "a", (60, 46, 140, 54), f"<attributes>{attribute}</attributes>")
    for folder in "cv":
        assert boxes(tmp_path / folder) == pytest.approx(expected, abs=0.01)


def test_boxes_from_0_to_1_are_scaled_to_their_photos(tmp_path):
    write_coco(tmp_path / "c/train.json", tmp_path / "c", bbox=(0.3, 0.46, 0.4, 0.08))
    assert boxes(tmp_path / "c") == pytest.approx([60, 46, 140, 54])
    write_voc(tmp_path / "v", "a", (0.3, 0.46, 0.7, 0.54))
    write_voc(tmp_path / "v", "b", (60, 46, 140, 54))
    assert boxes(tmp_path / "v") == pytest.approx([60, 46, 140, 54] * 2)


def test_a_stray_click_among_pixels_is_not_the_whole_photo(tmp_path):
    write_voc(tmp_path, "a", (0, 0, 1, 1))
    write_voc(tmp_path, "b", (60, 46, 140, 54))
    assert boxes(tmp_path)[:4] == [0, 0, 1, 1]


def test_fractions_that_are_not_cocos_corner_and_size_are_refused(tmp_path):
    write_coco(tmp_path / "train.json", tmp_path, bbox=(0.8, 0.5, 0.4, 0.08))
    with pytest.raises(ValueError, match="may be centres"):
        boxes(tmp_path)


def test_a_turned_yolo_box_may_leave_the_photo_and_a_repeated_row_counts_once(tmp_path):
    write_yolo(tmp_path, "a", row="0 .9 .2 1.08 .5 .9 .8 .72 .5\n" * 2)
    assert boxes(tmp_path) == pytest.approx([144, 20, 200, 80])


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("project", "train: ../datasets/x/images/train"),
        ("project", "path: ../datasets/x\ntrain: images/train"),
        ("project", "path: ..\\datasets\\x\ntrain: images\\train"),
        ("project/data", "path: ../datasets/x\ntrain: images/train"),  # YOLOv5
        ("project", "path: x\ntrain: images/train"),  # under datasets in the current folder
        ("project", "path: datasets/x\ntrain: images/train"),
        ("project", "path: ../datasets/x\ntrain: list.txt"),
    ],
)
def test_a_yolo_path_that_exists_comes_before_one_that_ends_alike(
    tmp_path, monkeypatch, place, text
):
    monkeypatch.chdir(tmp_path)
    write_yolo(tmp_path / "datasets/x", "a")
    write(tmp_path / "datasets/x/list.txt", "./images/train/a.png")
    write_yolo(tmp_path / place, "b")
    write_yolo(tmp_path / place, "c", "test")
    write(file := tmp_path / place / "d.yaml", f"{text}\ntest: ../lost/images/test\n{NAMES}")
    assert stems(file) == {"train": "a"}
    assert boxes(file) == pytest.approx([60, 46, 140, 54])


def test_a_yolo_path_with_two_readings_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_yolo(tmp_path / "x", "a")
    write_yolo(tmp_path / "project/x", "b")
    write(tmp_path / "project/d.yaml", f"path: x\ntrain: images/train\n{NAMES}")
    with pytest.raises(ValueError, match=r"could mean .* or "):
        stems(tmp_path / "project/d.yaml")


@pytest.mark.parametrize(
    ("file", "folder", "parts"),
    [
        ("annotations/instances_{}.json", "images/{}", ("Train", "Validation")),
        ("annotations/instances_{}.json", "{}", ("train2014", "val2014")),
        ("{}_annotations.JSON", "images", ("training", "validation")),
        ("pets_{}_v2.json", "{}", ("train", "val")),
        ("{}/labels.json", "{}/data", ("train", "validation")),
        ("{}/annotations/instances_default.json", "{}/images", ("train", "val")),
    ],
)
def test_cocos_parts_are_found_under_any_usual_name(tmp_path, file, folder, parts):
    for part, name in zip(parts, "ab", strict=True):
        write_coco(tmp_path / file.format(part), tmp_path / folder.format(part), name)
    write(tmp_path / "notes.json", "{}")
    assert stems(tmp_path) == {"train": "a", "val": "b"}


def test_no_coco_file_is_passed_over(tmp_path):
    write_coco(tmp_path / "result.json", tmp_path, "ab")
    assert stems(tmp_path) == {"train": "ab"}
    write_coco(tmp_path / "train.json", tmp_path, "a")
    with pytest.raises(ValueError, match=r"result\.json labels .*b\.png"):
        stems(tmp_path)
    write_coco(tmp_path / "val.json", tmp_path, "b")
    assert stems(tmp_path) == {"train": "a", "val": "b"}
    assert "result.json" in read_box_folder(tmp_path).skipped[0]
    write_coco(tmp_path / "train_fixed.json", tmp_path, "a", bbox=(9, 9, 9, 9))
    with pytest.raises(ValueError, match=r"train_fixed\.json labels .*a\.png"):
        stems(tmp_path)


def test_an_empty_label_file_is_read_without_a_word(tmp_path, caplog):
    (path := tmp_path / "background.txt").touch()
    assert read_text(path) == ""
    assert not caplog.records
