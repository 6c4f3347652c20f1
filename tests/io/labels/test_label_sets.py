"""Several labels an image, missing labels, and tables inside the folders of splits."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ensemble_plugins.io.labels.cutting import cut_images
from ensemble_plugins.io.labels.samples import Sample, class_names
from ensemble_plugins.io.labels.splits import read_parts

SETS = {"1": ("a", "b"), "2": ("a",), "3": ("b", "c"), "4": ()}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Write a table, and return the labels of each training image by its stem."""
    monkeypatch.chdir(tmp_path)
    for number in range(1, 7):
        Path(f"{number}.png").touch()

    def read(text, name="t.csv", multi_label=None, **options):
        Path(name).write_text(text.replace(" / ", "\n"), "utf-8")
        samples = read_parts(Path(name), multi_label=multi_label, **options)["train"]
        return {s.path.stem: s.label if s.labels is None else s.labels for s in samples}

    return read


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    "text",
    [
        "id,a,b,c / 1,1,1,0 / 2,1,0,0 / 3,0,1,1 / 4,0,0,0",
        "Photos;;; / File;a;b;c / 1;1,0;1,0;0,0 / 2;1,0;0,0;0,0 / 3;0,0;1,0;1,0 / 4;0,0;0,0;0,0",
        ",id,fold,a,b,c / 0,1,0,True,1,0 / 1,2,1,TRUE,no,0 / 2,3,0,FALSE,yes,1 / 3,4,1,FALSE,no,0",
        "id,a,b,c / 1,1.00E+00,1,0 / 2,1.00E+00,0,0 / 3,0.00E+00,1,1 / 4,0.00E+00,0,0",
        "id,a,b,c / 1,x,x, / 2,x / 3,,x,x / 4,,,",
        "id,a,b,c / 1,1,1,-1 / 2,1,-1,-1 / 3,-1,1,1 / 4,-1,-1,-1",
        "id,year,Genre,a,b,c,d / 1,99,x,1,1,0,0 / 2,21,y,1,0,0,0 / 3,7,z,0,1,1,0 / 4,8,z,0,0,0,0",
        "id,label / 1,a;b / 2,a / 3,b; c / 4,",
        "id,genres / 1,b|a / 2,a / 3,b|c / 4,",
        'id,labels / 1,"a, b" / 2,a / 3,"b,c" / 4,',
        "id\tlabel / 1\t['a', 'b'] / 2\t['a'] / 3\t['b' 'c'] / 4\t[]",
        'id;label / 1;[a, b] / 2;[a] / 3;"[""b"", ""c""]" / 4;[]',
        "id;label / 1;{'a': 1, 'b': 1} / 2;{'a': True, 'b': False} / 3;{'b': 1, 'c': 1} / 4;{}",
        "id;label / 1;array(['a', 'b'], dtype='<U1') / 2;['a'] / 3;['b', 'c'] / 4;['']",
        "id,label / 1,a / 1,b / 2,a / 3,b / 3,c / 3,c / 4,",
        "id,label,confidence / 1,a,1 / 1,b,1 / 2,a,1 / 2,b,0 / 3,b,1 / 3,c,1 / 4,a,0",
    ],
)
def test_labels_are_read_as_people_store_them(read, text):
    assert read(text) == SETS


@pytest.mark.parametrize(
    "text",
    [
        "image_name,tags / 1,a b / 2,a / 3,b c / 4,",
        "1.png a b / 2.png a / 3.png b c / 4.png ",
        "1.png,a,b / 2.png,a / 3.png,b,c / 4.png,",
    ],
)
def test_what_may_be_one_name_or_several_needs_the_flag(read, text):
    assert read(text, multi_label=True) == SETS
    if " a b" not in text:
        with pytest.raises(ValueError, match="--multi-label"):
            read(text)


def test_a_cell_can_be_declared_one_name(read):
    text = "id,label / 1,cat;dog / 2,cat / 3,dog"
    with pytest.raises(ValueError, match=r"line 2: .*'cat;dog'.*--multi-label.*--no-multi-label"):
        read(text)
    assert read(text, multi_label=False)["1"] == "cat;dog"
    assert read("id,label / 1,pet|cat / 2,pet|dog / 3,wild|cat")["1"] == "pet|cat"
    assert read("id;label / 1;1,0 / 2;0,0")["1"] == "1,0"


@pytest.mark.parametrize("row", ["{}.png {} {} {}", "{}.png,{},{},{}", "{}.png\t[{}, {}, {}]"])
def test_a_row_of_digits_is_one_hot_or_multi_hot(read, row):
    def rows(*digits):
        return " / ".join(row.format(number, *own) for number, own in enumerate(digits, 1))

    assert read(rows("001", "010", "100")) == {"1": "2", "2": "1", "3": "0"}
    assert read(rows("011", "010", "000")) == {"1": ("1", "2"), "2": ("1",), "3": ()}


@pytest.mark.parametrize(
    "text",
    [
        "id,a,b / 1,1,1 / 2,0,0 / 3,, / 4,NA,NA",
        "id,label / 1,\"['a', 'b']\" / 2,[] / 3, / 4,NaN",
    ],
)
def test_no_label_is_not_unlabelled(read, text):
    assert read(text, unlabelled=(spare := [])) == {"1": ("a", "b"), "2": ()}
    assert [sample.path.stem for sample in spare] == ["3", "4"]


@pytest.mark.parametrize("cell", ["2", "-1", "", "?"])
def test_a_stray_value_among_0_and_1_is_refused_and_columns_can_be_named(read, cell):
    text = f"id,a,b,c / 1,1,1,0 / 2,1,0,{cell} / 3,0,1,1"
    with pytest.raises(ValueError, match="line 3: expected 0 or 1 under 'c'"):
        read(text)
    for columns in "label=a:b", "label=B+A":
        assert read(text, columns=columns) == {"1": ("a", "b"), "2": ("a",), "3": ("b",)}


def test_a_list_that_is_cut_short_is_no_label(read):
    with pytest.raises(ValueError, match="line 3: expected a whole list"):
        read("id;label / 1;['a', 'b'] / 2;['a', 'b")


def test_one_split_shows_the_separator_for_all(read):
    Path("train.csv").write_text("id,label\n1,Sci Fi;War\n2,War\n3,Sci Fi;Drama")
    Path("test.csv").write_text("id,label\n4,Sci Fi")
    assert read_parts(Path(), multi_label=None)["test"][0].labels == ("Sci Fi",)


def test_only_a_classifier_takes_several_labels(read):
    with pytest.raises(ValueError, match=r"line 2: .*Only a classifier"):
        read("id,a,b / 1,1,1 / 2,0,1", multi_label="never")


@pytest.mark.parametrize(
    "mark", ["NA", "N/A", "#N/A", "NaN", "nan", "NULL", "<NA>", "#REF!", "n.a."]
)
@pytest.mark.parametrize("header", ["path,label / ", ""])
def test_a_missing_value_is_no_class(read, header, mark):
    text, spare, skipped = f"{header}1.png,cat / 2.png,{mark} / 3.png,None", [], []
    with pytest.warns(UserWarning, match="'None' is read as a class"):
        assert read(text, unlabelled=spare, skipped=skipped) == {"1": "cat", "3": "None"}
    assert [sample.path.stem for sample in spare] == ["2"]
    assert mark in skipped[0]


def test_na_among_codes_is_ambiguous(read):
    with pytest.raises(ValueError, match="line 3: 'NA' could be a missing value, or a class"):
        read("id,label / 1,EU / 2,NA / 3,SA")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("P01", "p01"), ("7", "7.0"), ("007", "7"), ("P-1", "p 01"), ("A", "a"), ("#7", "7")],
)
def test_spellings_of_a_group_are_one_group(read, ours, theirs):
    rows = f"id,label,group,split / 1,x,{ours},train / 2,x,{theirs},test"
    with pytest.raises(ValueError, match="is in both train and test"):
        read(rows)
    read(f"id,label,group / 1,x,{ours} / 2,x,{theirs} / 3,x,70 / 4,,{theirs}", unlabelled=(u := []))
    first, second, third = read_parts(Path("t.csv"))["train"]
    assert first.group == second.group == u[0].group != third.group


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("at_the_root", [False, True])
@pytest.mark.parametrize("label", ["x", ["x", "é"]])
def test_an_imagefolder_keeps_its_splits(read, name, at_the_root, label):
    touch("set/train/a.png", "set/train/b.png", "set/validation/a.png", "set/test/more/a.png")
    for folder in [Path("set")] if at_the_root else Path("set").iterdir():
        files = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*.png"))]
        lines = ["file_name;label", *(f"{file};{label}" for file in files)]
        if name.endswith("jsonl"):
            lines = [json.dumps({"file_name": file, "label": label}) for file in files]
        (folder / name).write_text("\n".join(lines), "utf-8")
    parts = read_parts(Path("set"), multi_label=None)
    folders = {part: [s.path.parts[1] for s in samples] for part, samples in parts.items()}
    assert folders == {"train": ["train"] * 2, "val": ["validation"], "test": ["test"]}
    assert parts["test"][0].names == tuple(label)


def test_a_table_of_other_facts_does_not_displace_class_folders(read):
    touch("set/cat/1.png", "set/dog/2.png")
    Path("set/facts.csv").write_text("path,dark,blurred\ncat/1.png,0,1\ndog/2.png,1,1")
    assert class_names(read_parts(Path("set"), multi_label=None)["train"]) == ["cat", "dog"]


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_label_is_on_both_sides_of_a_cut(tmp_path, seed):
    random, samples = np.random.default_rng(seed), []
    owners = {f"rare{n}": random.choice(40, 3, replace=False) for n in range(15)}
    for number in range(40):
        path = tmp_path / f"{number}.png"
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
        samples.append(Sample(path, "").with_labels(n for n in owners if number in owners[n]))
    assert [*map(class_names, cut_images(samples, "test", 0.2))] == [sorted(owners)] * 2


def test_none_among_numbers_is_missing(read):
    assert read("id,label / 1,0 / 2,None / 3,1 / 4,?") == {"1": "0", "3": "1"}


@pytest.mark.parametrize("cells", [("a|b", "a|NA", "a"), ("['a', 'b']", "['nan']", "['a']")])
def test_a_missing_value_in_a_list_is_no_label(read, cells):
    with pytest.raises(ValueError, match=r"line 3: '(NA|nan)' in .* missing value"):
        read("id;label / 1;{} / 2;{} / 3;{}".format(*cells))


@pytest.mark.parametrize("cell", ["[False, True, True]", "tensor([0., 1., 1.])"])
def test_a_row_of_digits_may_be_written_by_python(read, cell):
    assert read(f"id;label / 1;{cell} / 2;[1, 0, 0]") == {"1": ("1", "2"), "2": ("0",)}


@pytest.mark.parametrize("multi_label", [None, True])
@pytest.mark.parametrize("row", ["0 1 2 0", "0 1 0", "0.5 0.2 0.2 0.1"])
def test_a_faulty_row_of_digits_is_refused(read, row, multi_label):
    with pytest.raises(ValueError, match=r"line 2: expected .*0 or 1"):
        read(f"1.png 0 0 1 0 / 2.png {row} / 3.png 1 0 0 1", "t.txt", multi_label)


@pytest.mark.parametrize("sign", "/+&")
def test_names_that_a_sign_joins_need_the_flag(read, sign):
    text = f"id,label / 1,a{sign}b / 2,a / 3,b"
    with pytest.raises(ValueError, match="--multi-label"):
        read(text)
    assert read(text, multi_label=True)["1"] == ("a", "b")
    assert read(f"id,label / 1,a{sign}b / 2,a / 3,c")["1"] == f"a{sign}b"


def test_a_test_table_of_zeros_is_no_test(read):
    Path("train.csv").write_text("id,a,b\n1,1,1\n2,0,0")
    Path("test.csv").write_text("id,a,b\n3,0,0\n4,0,0")
    assert {k: len(v) for k, v in read_parts(Path(), multi_label=None).items()} == {"train": 2}


@pytest.mark.parametrize(("header", "columns"), [("breed,age", "breed"), ("a,b", "a+b")])
def test_the_advice_for_an_imagefolder_keeps_its_splits(read, header, columns):
    folders = ("x/", "y/") if "+" in columns else ("", "")
    for part in "train", "test":
        touch(*(f"set/data/{part}/{folder}{n}.png" for n, folder in enumerate(folders)))
        rows = "file_name,{}\n{}0.png,1,1\n{}1.png,0,1".format(header, *folders)
        rows = rows if "+" in columns else rows.replace("g,1", "g,pug").replace("g,0", "g,lab")
        Path(f"set/data/{part}/metadata.csv").write_text(rows)
    with pytest.raises(ValueError, match="--columns label=HEADER"):
        read_parts(Path("set"), multi_label=None)
    parts = read_parts(Path("set"), columns=f"label={columns}", multi_label=None)
    assert class_names(parts["test"]) == (["a", "b"] if "+" in columns else ["lab", "pug"])
