"""Pascal VOC and YOLO folders, as their tools save them."""

import json
from pathlib import Path

import pytest
from PIL import Image

from ensemble_plugins.io.boxes.folders import read_box_folder, split_of

XML = """<annotation><filename>{name}</filename>
<size><width>80</width><height>40</height></size>
<object><name>dog</name><difficult>0</difficult>
  <part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>
  <bndbox><xmin>20</xmin><ymin>10</ymin><xmax>60.0</xmax><ymax>20</ymax></bndbox></object>
</annotation>"""
ROW = "1 0.5 0.375 0.5 0.25\n"
DOG = [([20, 10, 60, 20], "dog")]
NAMES = "names: [cat, dog]\n"


def write(root, files):
    """A path's value is its text. An image has none, and a label file may take the usual one."""
    for name, text in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() in (".jpg", ".png"):
            Image.new("RGB", (80, 40)).save(path)
        else:
            usual = XML.format(name="renamed.jpg") if path.suffix.lower() == ".xml" else ROW
            path.write_bytes((usual if text is None else text).encode())
    return root


def pairs(image, label, **parts):
    parts = parts or {"train": "a", "val": "b"}
    return {form.format(p, n): None for p, n in parts.items() for form in (image, label)}


def summary(folder):
    return {
        part: {i.path.stem: [(each.box, each.name) for each in i.objects] for i in images}
        for part, images in folder.parts.items()
    }


VOC = pairs("JPEGImages/{1}.jpg", "Annotations/{1}.xml")
VOC |= {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "\ufeffb \r\n\r\n"}
YOLO = pairs("images/{0}/{1}.jpg", "labels/{0}/{1}.txt")
LAYOUTS = {
    "the devkit": {f"VOCdevkit/VOC2007/{name}": text for name, text in VOC.items()}
    | {"VOCdevkit/VOC2007/SegmentationClass/a.png": None},
    "trainval and val": {k.replace("train.", "trainval."): v for k, v in VOC.items()}
    | {"ImageSets/Main/trainval.txt": "a\nb\n", "ImageSets/Main/test.txt": "unlabelled\n"},
    "VOC from Roboflow": pairs("{0}/{1}.JPG", "{0}/{1}.XML", train="a", valid="b"),
    "Ultralytics, moved": YOLO
    | {"d.yaml": "path: C:\\x\ntrain: images/train\nval: [images/val]\nnames:\n 0: cat\n 1: dog"},
    "Roboflow": pairs("{0}/images/{1}.jpg", "{0}/labels/{1}.txt", train="a", valid="b")
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/x\n{NAMES}"}
    | {"README.roboflow.txt": "Exported"},
    "labelImg": pairs("{0}/{1}.jpg", "{0}/{1}.TXT")
    | dict.fromkeys(("train/classes.txt", "val/classes.txt"), "cat\r\ndog\r\n"),
    "Darknet from CVAT": pairs("obj_data/{1}.jpg", "obj_data/{1}.txt")
    | {"train.txt": "data/obj_data/a.jpg", "Validation.txt": "data\\obj_data\\b.jpg"}
    | {"obj.names": "cat\ndog"},
    "polygons": YOLO
    | {"labels/train/a.txt": "1 .25 .25 .75 .25 .5 .5", "data.yaml": NAMES, "test/c.jpg": None},
    "key points": YOLO
    | {"labels/val/b.txt": "1 0.5 0.375 0.5 0.25 0.1 0.1 2", "a.yml": f"{NAMES}kpt_shape: [1, 3]"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_layout_gives_the_same_boxes(tmp_path, layout):
    folder = read_box_folder(write(tmp_path, LAYOUTS[layout]))
    assert summary(folder) == {"train": {"a": DOG}, "val": {"b": DOG}}


def test_a_yaml_file_may_point_outside_its_folder(tmp_path):
    text = f"path: {tmp_path / 'set'}\ntrain: images/train\nval: images/val\n{NAMES}"
    write(tmp_path / "set", YOLO)
    write(tmp_path / "configs", {"mine.yaml": text, "other.yaml": "names: [no]"})
    folder = read_box_folder(tmp_path / "configs/mine.yaml")
    assert summary(folder) == {"train": {"a": DOG}, "val": {"b": DOG}}


def test_an_unlabelled_image_is_background_for_yolo_and_is_skipped_for_voc(tmp_path):
    yolo = read_box_folder(write(tmp_path / "y", YOLO | {"images/train/c.jpg": None}))
    assert summary(yolo)["train"] == {"a": [(DOG[0][0], "1")], "c": []}
    assert yolo.classes == ["0", "1"]
    voc = read_box_folder(write(tmp_path / "v", VOC | {"JPEGImages/c.jpg": None}))
    assert [("no XML" in line, "c.jpg" in line) for line in voc.skipped] == [(True, True)]


def test_no_image_both_trains_and_tests(tmp_path):
    text = f"train: images/train\nval: images/train\n{NAMES}"
    assert list(read_box_folder(write(tmp_path / "y", YOLO | {"d.yaml": text})).parts) == ["train"]
    voc = read_box_folder(write(tmp_path / "v", VOC | {"ImageSets/Main/train.txt": "a\nb"}))
    assert summary(voc) == {"train": {"a": DOG}, "val": {"b": DOG}}
    assert "also held out" in voc.skipped[0]
    assert [image.path.stem for image in split_of(voc.parts, "all")] == ["a", "b"]


def test_yolos_shares_are_of_the_upright_photo(tmp_path):
    write(tmp_path, {"a.txt": None})
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 80)).save(tmp_path / "a.jpg", exif=exif)
    assert summary(read_box_folder(tmp_path))["train"]["a"][0][0] == DOG[0][0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (VOC | {"Annotations/a.xml": XML[:-5]}, "a.xml is not valid XML"),
        (VOC | {"Annotations/a.xml": XML.replace("60.0", "6")}, "a.xml, object 1"),
        (VOC | {"Annotations/a.xml": XML.replace("dog", "Dog")}, "spell them alike"),
        (VOC | {"Annotations/c.xml": None}, "c.xml has no image"),
        (VOC | {"JPEGImages/a.png": None}, "a.xml could be for"),
        (VOC | {"ImageSets/Main/val.txt": "b\nc"}, "val.txt, line 2"),
        (VOC | {"labels/a.txt": None}, "both Pascal VOC labels"),
        ({"a.jpg": None, "a.xml": "<annotations/>"}, "no Pascal VOC annotation"),
        ({"a.jpg": None}, "no COCO annotations"),
        (YOLO | {"labels/val/b.txt": "\n1 40 15 40 10"}, "b.txt, line 2: .* not pixels"),
        (YOLO | {"labels/val/b.txt": "1 .5 .5 -.01 .5"}, "not negative"),
        (YOLO | {"labels/val/b.txt": "1 .5 .5 .5 .5 .9"}, "b.txt, line 1"),
        (YOLO | {"classes.txt": "cat"}, "class number from 0 to 0"),
        (YOLO | {"classes.txt": "cat\ndog", "obj.names": "dog\ncat"}, "different classes"),
        (YOLO | {"d.yaml": f"nc: 3\n{NAMES}"}, "nc must count them"),
        (YOLO | {"classes.txt": ""}, "classes.txt is empty"),
        (YOLO | {"data.yaml": ""}, "data.yaml names no classes"),
        (YOLO | {"d.yaml": "names: [cat"}, "d.yaml is not valid YAML"),
        (YOLO | {"d.yaml": f"train: lost\n{NAMES}"}, "lost for train"),
    ],
)
def test_a_fault_is_named(tmp_path, files, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_box_folder(write(tmp_path, files))


def test_a_format_can_be_chosen_and_coco_comes_first(tmp_path):
    write(tmp_path, VOC | {"labels/a.txt": None})
    assert read_box_folder(tmp_path, "voc").classes == ["dog"]
    assert read_box_folder(tmp_path, "yolo").classes == ["0", "1"]
    images, categories = [{"id": 1, "file_name": "JPEGImages/a.jpg"}], [{"id": 1, "name": "fox"}]
    content = {"images": images, "categories": categories, "annotations": []}
    Path(tmp_path, "train.json").write_text(json.dumps(content))
    assert read_box_folder(tmp_path).classes == ["fox"]


def test_the_blood_cells_are_read_as_distributed(real_data):
    folder = read_box_folder(real_data("bccd"))
    sizes = [len(split_of(folder.parts, split)) for split in ("train", "val", "test", "all")]
    assert (sizes, folder.classes) == ([205, 87, 72, 364], ["Platelets", "RBC", "WBC"])
    assert sum(len(image.objects) for image in split_of(folder.parts, "all")) == 4888
