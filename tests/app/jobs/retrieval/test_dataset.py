import shutil
import tarfile

import pytest
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import set_data_root
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.retrieval.dataset import RetrievalImages
from ensemble_plugins.app.jobs.retrieval.job import RetrievalJob
from ensemble_plugins.app.jobs.retrieval.public_sets import read_layout

JOB = RetrievalJob()
# The files of each layout, then the one training and the last test image that they list.
LISTS = {
    "cub200_2011": (
        {"images.txt": "1 a/x.jpg\n2 b/y.jpg\n", "image_class_labels.txt": "2 101\n1 100\n"},
        ("images/a/x.jpg", "images/b/y.jpg"),
    ),
    "online_products": (
        {
            "Ebay_train.txt": "image_id class_id super_class_id path\n1 1 1 a/x.JPG\n",
            "Ebay_test.txt": "image_id class_id super_class_id path\n2 2 1 a/y.JPG\n",
        },
        ("a/x.JPG", "a/y.JPG"),
    ),
    "in_shop": (
        {
            "Eval/list_eval_partition.txt": "2\nimage_name item_id evaluation_status\n"
            "img/x.jpg id_1 train\nimg/y.jpg id_2 query\n"
        },
        ("img/x.jpg", "img/y.jpg"),
    ),
    "vehicleid_large": (
        {
            "train_test_split/train_list.txt": "01 1\n",
            "train_test_split/test_list_2400.txt": "02 2\n",
        },
        ("image/01.jpg", "image/02.jpg"),
    ),
}


def write(root, layout, change=str):
    for name, text in LISTS[layout][0].items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(change(text).encode())


@pytest.mark.parametrize("layout", LISTS)
@pytest.mark.parametrize(
    "change", [str, lambda t: "\ufeff" + t.replace("\n", " \r\n\r\n").replace(" ", "\t")]
)
def test_lists_as_people_save_them(tmp_path, layout, change):
    write(tmp_path, layout, change)
    found = [[sample.path for sample in part] for part in read_layout(layout, tmp_path)]
    assert found == [[tmp_path / name] for name in LISTS[layout][1]]


@pytest.mark.parametrize("layout", LISTS)
def test_a_malformed_row_is_named(tmp_path, layout):
    write(tmp_path, layout, lambda text: text + "oops\n")
    with pytest.raises(ValueError, match=r"\.txt, line \d"):
        read_layout(layout, tmp_path)


@pytest.mark.parametrize("layout", LISTS)
def test_missing_images_say_where_they_go(tmp_path, layout):
    write(tmp_path, layout)
    with pytest.raises(FileNotFoundError, match=f"1 of the images.*{LISTS[layout][1][1]}"):
        RetrievalImages(str(tmp_path), "test", layout, size=32)


def test_the_splits_of_a_folder_share_no_class(tmp_path, write_classes):
    write_classes(tmp_path, classes=20, images=2)
    train, val, test = (
        set(RetrievalImages(str(tmp_path), split, size=32).metainfo["classes"])
        for split in ("train", "val", "test")
    )
    assert [len(train), len(val), len(test), len(train | val | test)] == [8, 2, 10, 20]


def paths_of(root, split, **options):
    return {
        s.path.relative_to(root).parts[0]
        for s in RetrievalImages(str(root), split, size=32, **options).samples
    }


@pytest.mark.filterwarnings("ignore:.*also train")
@pytest.mark.parametrize(
    ("parts", "val", "test"),
    [
        ("train val test", "val", "test"),
        ("train test", "train", "test"),
        ("train val", "train", "val"),
    ],
)
def test_split_folders_are_no_products(tmp_path, write_classes, parts, val, test):
    for part in parts.split():
        write_classes(tmp_path / part, classes=10, images=2)
    found = [paths_of(tmp_path, split) for split in ("trainval", "train", "val", "test", "all")]
    assert found == [{"train"}, {"train"}, {val}, {test}, set(parts.split())]
    with pytest.warns(UserWarning, match="10 of the 10 test classes .* also train"):
        assert len(RetrievalImages(str(tmp_path), "test", size=32).metainfo["classes"]) == 10


def test_nested_products_and_what_is_skipped(tmp_path, write_classes):
    for shelf in ("fruit", "milk"):
        write_classes(tmp_path / shelf, classes=3, images=2)
    (tmp_path / "milk/class0/photo.heic").touch()
    dataset = RetrievalImages(str(tmp_path), "all", class_folders="leaf", size=32)
    assert dataset.metainfo["classes"][3:] == ["milk/class0", "milk/class1", "milk/class2"]
    assert "photo.heic" in dataset.skipped[0]


def test_all_data_trains_on_every_class(tmp_path, write_classes):
    config = load_config("retrieval/bier_demo", ["all_data=True"])
    set_data_root(config, write_classes(tmp_path, classes=6, images=2))
    JOB.configure(config, None)
    assert (config.model.num_classes, len(DATASETS.build(config.train_dataloader.dataset))) == (
        6,
        12,
    )


@pytest.fixture(scope="module")
def official(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("lists")
    with tarfile.open(real_data("references/index_files.tar.gz")) as archive:
        archive.extractall(root, filter="data")
    shutil.copy(root / "vehicleid/train_50000.txt", root / "vehicleid/train_list.txt")
    shutil.copytree(root / "cars196", root / "cars_devkit")
    (root / "cars_devkit/cars_train").mkdir()
    return root


@pytest.mark.parametrize(
    ("layout", "folder", "sizes"),
    [
        ("cub200_2011", "CUB_200_2011", (5864, 5924, 5924)),
        ("cars196", "cars196", (8054, 8131, 8131)),
        ("cars196", "cars_devkit", (8054, 8131, 8131)),
        ("online_products", "sop", (59551, 60502, 60502)),
        ("in_shop", "inshop", (25882, 14218, 12612)),
        ("vehicleid_small", "vehicleid", (49999, 6493 - 800, 800)),
    ],
)
def test_the_official_lists(official, layout, folder, sizes):
    train, test = read_layout(layout, official / folder)
    assert (len(train), sum(s.query for s in test), sum(s.gallery for s in test)) == sizes
