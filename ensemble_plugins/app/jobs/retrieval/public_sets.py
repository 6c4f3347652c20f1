"""The public retrieval sets in their official layouts. A reader returns (training, test)."""

import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ensemble_plugins.io.images import require_folder
from ensemble_plugins.io.labels.samples import Sample, class_names, read_labelled
from ensemble_plugins.io.matlab import read_variables
from ensemble_plugins.io.rows import Row, read_rows

Parts = tuple[list[Sample], list[Sample]]


def split_classes(samples: list[Sample], share: float) -> Parts:
    """Part the first ``share`` of the classes, in the order of their names, from the rest."""
    names = class_names(samples)
    first = set(names[: round(share * len(names))])
    return [s for s in samples if s.label in first], [s for s in samples if s.label not in first]


def _numbered(number: int) -> str:
    return f"{number:07d}"  # so that names sort as the numbers do


def _first_existing(root: Path, *names: str) -> Path:
    return next((root / name for name in names if (root / name).exists()), root / names[0])


def _below(root: Path, name: str) -> Path:
    return root / name.replace("\\", "/")


def _after_header(rows: list[Row], first_column: str) -> list[Row]:
    return rows[1:] if rows and rows[0].text.lower().startswith(first_column) else rows


def _folders(root: Path) -> Parts:
    return split_classes(read_labelled(root), 0.5)


def _cub(root: Path) -> Parts:
    classes = {}
    for row in read_rows(root / "image_class_labels.txt"):
        image, label = row.fields(2, "an image id and a class id")
        classes[image] = row.whole(label, "a class id")
    parts: Parts = [], []
    for row in read_rows(root / "images.txt"):
        image, name = row.fields(2, "an image id and a path")
        if image not in classes:
            raise row.error("an image id that image_class_labels.txt has")
        sample = Sample(_below(root / "images", name), _numbered(classes[image]))
        parts[classes[image] > 100].append(sample)
    return parts


def _cars(root: Path) -> Parts:
    sources = [(root / "cars_annos.mat", root, "relative_im_path")]
    train_list = _first_existing(root, "devkit/cars_train_annos.mat", "cars_train_annos.mat")
    if train_list.exists() and not (root / "car_ims").exists() and (root / "cars_train").exists():
        name = "cars_test_annos_withlabels.mat"
        test_list = _first_existing(root, name, f"devkit/{name}")
        sources = [
            (train_list, root / "cars_train", "fname"),
            (test_list, root / "cars_test", "fname"),
        ]
    parts: Parts = [], []
    for listing, folder, column in sources:
        for record in read_variables(listing, "annotations")[0][0]:
            label = int(record["class"].item())
            parts[label > 98].append(Sample(folder / record[column].item(), _numbered(label)))
    return parts


def _online_products(root: Path) -> Parts:
    def read(name: str) -> list[Sample]:
        samples = []
        for row in _after_header(read_rows(root / name), "image_id"):
            _, label, _, path = row.fields(
                4, "an image id, a class id, a super-class id and a path"
            )
            samples.append(Sample(_below(root, path), _numbered(row.whole(label, "a class id"))))
        return samples

    return read("Ebay_train.txt"), read("Ebay_test.txt")


def _in_shop(root: Path) -> Parts:
    listing = _first_existing(root, "Eval/list_eval_partition.txt", "list_eval_partition.txt")
    images = _first_existing(root, "img", "Img/img").parent
    count, *rows = read_rows(listing) or [Row(listing, 1, "")]
    rows = _after_header(rows, "image_name")
    if count.whole(count.text, "the number of images") != len(rows):
        raise count.error(f"the number of images, {len(rows)}")
    parts: Parts = [], []
    for row in rows:
        path, item, role = row.fields(3, "a path, an item id and its part")
        role = role.lower()
        if role not in ("train", "query", "gallery"):
            raise row.error("train, query or gallery in the last column")
        sample = Sample(_below(images, path), item, role != "gallery", role != "query")
        parts[role != "train"].append(sample)
    return parts


def _vehicle_id(root: Path, vehicles: int) -> Parts:
    def read(name: str) -> list[Sample]:
        samples = []
        for row in read_rows(_first_existing(root, f"train_test_split/{name}", name)):
            image, vehicle = row.fields(2, "an image id and a vehicle id")
            label = _numbered(row.whole(vehicle, "a vehicle id"))
            samples.append(Sample(root / "image" / f"{image}.jpg", label))
        return samples

    by_vehicle = defaultdict(list)
    for sample in read(f"test_list_{vehicles}.txt"):
        by_vehicle[sample.label].append(sample)
    test = []
    for label, group in by_vehicle.items():  # one gallery image a vehicle, the same every time
        chosen = random.Random(label).choice(sorted(group))
        test += [s._replace(query=s is not chosen, gallery=s is chosen) for s in group]
    return read("train_list.txt"), test


LAYOUTS: dict[str, Callable[[Path], Parts]] = {
    "folders": _folders,
    "cub200_2011": _cub,
    "cars196": _cars,
    "online_products": _online_products,
    "in_shop": _in_shop,
    "vehicleid_small": partial(_vehicle_id, vehicles=800),
    "vehicleid_medium": partial(_vehicle_id, vehicles=1600),
    "vehicleid_large": partial(_vehicle_id, vehicles=2400),
}


def read_layout(layout: str, root: Path) -> Parts:
    if not root.is_file():
        require_folder(root)
    return LAYOUTS[layout](root)
