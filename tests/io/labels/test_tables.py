"""A table's columns, and where its images lie."""

import pytest

from ensemble_plugins.io.labels.splits import read_parts


@pytest.fixture
def read(tmp_path):
    """Write a table and empty images, and return each part as ``path=label`` words."""

    def read(text, files="", name="labels.csv", source=None, **options):
        for image in files.split():
            (tmp_path / image).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / image).touch()
        (tmp_path / name).write_text(text.replace(" / ", "\n"), "utf-8")
        parts = read_parts(source or tmp_path / name, **options)
        return {
            part: " ".join(f"{s.path.relative_to(tmp_path).as_posix()}={s.label}" for s in samples)
            for part, samples in parts.items()
        }

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split / 1.png,x,Training / 2.png,x,valid / 3.png,y,TEST",
        "Subset;file;class / train;1.png;x / val;2.png;x / test;3.png;y",
        "1.png x train / 2.png x val / 3.png y test",
        "1.png,train,x / 2.png,val,x / 3.png,test,y",
    ],
)
def test_a_rows_split_counts(read, text):
    expected = {"train": "1.png=x", "val": "2.png=x", "test": "3.png=y"}
    assert read(text, "1.png 2.png 3.png") == expected


def test_words_that_are_no_split_stay_in_the_label(read):
    assert read("1.png freight train / 2.png red bus", "1.png 2.png") == {
        "train": "1.png=freight train 2.png=red bus"
    }
    assert list(read("path,label,set / 1.png,x,Lego 7 / 2.png,y,Lego 8")) == ["train"]


@pytest.mark.parametrize(
    ("rows", "images", "expected"),
    [
        ("7,x / 8,y", "train/007.jpg train/008.png test/9.jpg", "train/007.jpg=x train/008.png=y"),
        (
            "1,x / 2,y",
            "test/1.jpg test/2.jpg train/1.jpg train/2.jpg",
            "train/1.jpg=x train/2.jpg=y",
        ),
        ("1.jpg,x / 1.jpg,y", "all/x/1.jpg all/y/1.jpg", "all/x/1.jpg=x all/y/1.jpg=y"),
        (r"C:\d\a\1.jpg,x / C:\d\b\1.jpg,y", "a/1.jpg b/1.jpg", "a/1.jpg=x b/1.jpg=y"),
        ("../input/a/1.jpg,x / ../input/b/2.jpg,y", "i/1.jpg i/2.jpg", "i/1.jpg=x i/2.jpg=y"),
    ],
)
def test_an_image_is_found_by_its_id_or_the_end_of_its_path(read, rows, images, expected):
    assert read(f"image_id,label / {rows}", images) == {"train": expected}


@pytest.mark.parametrize(
    ("rows", "images", "message"),
    [
        ("1,x / 2,y", "a/1.jpg a/2.jpg b/1.jpg b/2.jpg", "line 2: '1' could be .*--images"),
        ("1,x / 2,y", "train/1.jpg test/1.jpg test/2.jpg test/3.jpg", "missing.*'2' on line 3"),
        ("a/1.jpg,x / a/2.jpg,y", "a/1.jpg b/2.jpg", "missing.*'a/2.jpg' on line 3"),
        (r"C:\d\a\1.jpg,x / C:\d\a\2.jpg,y", "a/1.jpg b/2.jpg", "missing.* on line 3"),
        ("1,x / 2,y / 3,x|y", "1.jpg 2.jpg 3.jpg", "line 4: one image has several labels"),
    ],
)
def test_a_namesake_never_stands_in_for_an_image(read, rows, images, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(f"image_id,label / {rows}", images, "train.csv")


def test_columns_and_images_name_the_rest(read, tmp_path):
    text, images = "Photo No.,species,split / 1,x,a / 2,y,b", "a/1.jpg a/2.jpg b/1.jpg b/2.jpg"
    columns = "path=Photo No.,label=species,split="
    assert read(text, images, columns=columns, images=tmp_path / "b") == {
        "train": "b/1.jpg=x b/2.jpg=y"
    }
    with pytest.raises(ValueError, match="'shelf' is missing as the group column"):
        read(text, columns=f"{columns},group=shelf")
    with pytest.raises(ValueError, match="are for a table"):
        read(text, "a/x/1.jpg", source=tmp_path / "a", columns=columns)


def test_a_competitions_folder_is_read_without_its_test_ids(read, tmp_path):
    (tmp_path / "test.csv").write_text("image_id,site\n3,arm\n")
    text, images = (
        "image_id,site,target / 1,arm,0 / 2,leg,1",
        "train_images/1.jpg train_images/2.jpg",
    )
    assert read(text, f"{images} test_images/3.jpg", "train.csv", tmp_path) == {
        "train": "train_images/1.jpg=0 train_images/2.jpg=1"
    }


def test_spellings_that_look_the_same_are_one_class(read):
    labels = "1", "1.0", "red\xa0fox", "red  fox", "café", "cafe\u0301", "A", "a"
    text = " / ".join(["path,label", *(f"{n}.png,{label}" for n, label in enumerate(labels))])
    assert read(text, " ".join(f"{n}.png" for n in range(8)))["train"] == (
        "0.png=1 1.png=1 2.png=red fox 3.png=red fox 4.png=café 5.png=café 6.png=A 7.png=a"
    )


def test_a_training_row_with_no_label_is_an_unlabelled_image(read):
    text, spare = "path,label,split / 1.png,x,train / 2.png,,train / 3.png,, / 4.png,,test", []
    assert read(text, "1.png 2.png 3.png 4.png", unlabelled=spare) == {"train": "1.png=x"}
    assert [sample.path.name for sample in spare] == ["2.png", "3.png"]


def test_a_group_cannot_lie_in_two_splits(read):
    with pytest.raises(ValueError, match=r"group 'g' .* is in both train and test"):
        read("path,label,split,group / 1.png,x,train,g / 2.png,x,test,g", "1.png 2.png")


def test_a_column_of_file_names_goes_before_a_counter_and_any_column_may_hold_splits(read):
    text = "id,photo,label,dataset / 2,1.png,a,train / 1,2.png,b,Test"
    assert read(text, "1.png 2.png") == {"train": "1.png=a", "test": "2.png=b"}


@pytest.mark.parametrize("header", ["path,label / ", ""])
def test_several_labels_are_refused_though_one_never_stands_alone(read, header):
    with pytest.raises(ValueError, match="several labels"):
        read(f"{header}1.png,cat|dog / 2.png,cat / 3.png,bird|dog", "1.png 2.png 3.png")


def test_names_of_two_words_are_not_several_labels(read):
    rows = "1.png,red apple / 2.png,green apple / 3.png,red pepper / 4.png,green pepper"
    assert "4.png=green pepper" in read(f"path,labels / {rows}", "1.png 2.png 3.png 4.png")["train"]


def test_a_table_among_class_folders_is_never_passed_over(read, tmp_path):
    agreeing, folders = "path,label / a/1.png,a / b/2.png,b", {"train": "a/1.png=a b/2.png=b"}
    assert read(agreeing, "a/1.png b/2.png", source=tmp_path) == folders
    for text in ("path,label / a/1.png,x", "path,label,split / a/1.png,a,train / b/2.png,b,test"):
        with pytest.raises(ValueError, match=r"by its folders or by labels\.csv"):
            read(text, source=tmp_path)
        assert read(text, source=tmp_path, classes="top") == folders


def test_a_folder_with_one_table_and_no_class_folders_is_that_table(read, tmp_path):
    found = read("image_id,label / 1,x / 2,y", "images/1.png images/2.png", source=tmp_path)
    assert found == {"train": "images/1.png=x images/2.png=y"}
