import pytest

from ensemble_plugins.io.labels.splits import read_parts


@pytest.fixture
def read(tmp_path):
    """Make the files that are named, and return each part's labels."""

    def read(names, **options):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        parts = read_parts(tmp_path, **options)
        return {part: [sample.label for sample in samples] for part, samples in parts.items()}

    return read


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        ("bus/1.jpg train/1.jpg test/1.jpg", {"train": ["bus", "test", "train"]}),
        ("train/a/1.jpg", {"train": ["a"]}),
        ("training_set/a/1.jpg test_set/a/1.jpg", {"train": ["a"], "test": ["a"]}),
        ("seg_train/seg_train/a/1.jpg Test/Test/a/1.jpg", {"train": ["a"], "test": ["a"]}),
        ("a/1.avif b/1.AVIF", {"train": ["a", "b"]}),
        (
            "Training/a/1.jpg Valid/b/1.jpg testing/c/1.jpg icons/a/1.jpg",
            {"train": ["a"], "val": ["b"], "test": ["c"]},
        ),
    ],
)
def test_splits_are_told_from_classes(read, names, parts):
    assert read(names) == parts


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/steam/1.jpg bus/red/1.jpg", "could be the training split, or a class like bus"),
        ("a/1.jpg b/1.jpg test/a/1.jpg", "could be a class or a split"),
        ("train/a/1.jpg val/a/1.jpg valid/a/1.jpg", "both the val split"),
        ("train/a/1.jpg test/1.jpg", "test have no labels"),
        ("train/1.jpg test/1.jpg", "no labelled training images"),
        ("val/a/1.jpg test/a/1.jpg", "no labelled training images"),
        ("a/1.heic b/1.heic", r"no labelled images.*\.heic files"),
    ],
)
def test_a_layout_with_two_readings_or_none_names_the_cause(read, names, message):
    with pytest.raises(ValueError, match=message):
        read(names)


def test_nested_folders_are_read_from_the_top_or_by_leaf_but_never_guessed(read):
    names = "train/fruit/apple/red/1.jpg train/fruit/pear/1.jpg train/milk/red/1.jpg"
    with pytest.raises(ValueError, match=r"2 top folders \(fruit, milk\).*3 .*\(fruit/apple/red, "):
        read(names)
    assert read(names, classes="top") == {"train": ["fruit", "fruit", "milk"]}
    assert read(names, classes="leaf") == {"train": ["fruit/apple/red", "fruit/pear", "milk/red"]}


def test_lists_give_the_splits(read, tmp_path):
    (tmp_path / "train.txt").write_text("train/1.jpg, 7, 0\ntrain/2.jpg, 8, 0\n")
    (tmp_path / "test.csv").write_text("path,label\nother/3.jpg,7\n")
    (tmp_path / "val.txt").write_text("Notes on validation\n")
    assert read("train/1.jpg train/2.jpg other/3.jpg") == {"train": ["7", "8"], "test": ["7"]}


def test_what_is_left_out_is_said(read):
    skipped = []
    read("a/1.jpg b/1.heic b/2.HEIC loose.png a/.DS_Store", skipped=skipped)
    assert [line.partition(": ")[0] for line in skipped] == [
        ".heic files, which are not read as images (2)",
        "images in no class's folder (1)",
        "folders with no image to read (1)",
    ]


def test_a_file_in_two_splits_is_never_trained_on(read, tmp_path):
    read("train/a/1.jpg train/a/2.jpg test/a/3.jpg")
    (tmp_path / "test/a/soft.jpg").symlink_to(tmp_path / "train/a/1.jpg")
    (tmp_path / "train/a/hard.jpg").hardlink_to(tmp_path / "train/a/2.jpg")
    (tmp_path / "val").symlink_to("test")
    parts = read_parts(tmp_path)
    names = {part: [sample.path.name for sample in samples] for part, samples in parts.items()}
    assert names == {"train": ["2.jpg"], "test": ["3.jpg", "soft.jpg"]}


def test_a_leaf_that_lies_deeper_in_one_split_is_the_same_class(read):
    names = "train/veg/cap/1.jpg train/a/x/1.jpg test/veg/mushroom/cap/2.jpg test/b/x/2.jpg"
    with pytest.warns(UserWarning, match="veg/mushroom/cap is read as the class veg/cap"):
        assert read(names, classes="leaf")["test"] == ["b/x", "veg/cap"]
