from collections import Counter
from pathlib import Path

import pytest

from ensemble_plugins.io.labels.samples import Sample, hold_out, read_labelled


@pytest.fixture
def read_csv(tmp_path):
    def read(text):
        (tmp_path / "sub").mkdir()
        (tmp_path / "a.png").touch()
        (tmp_path / "b c.png").touch()
        (tmp_path / "list.csv").write_bytes(text.encode())
        return [(s.path.name, s.label) for s in read_labelled(tmp_path / "list.csv")]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,cat\nb c.png,café\n",
        "a.png,cat\nb c.png,café",
        "a.png, cat, 0\r\n\r\nb c.png, café, 7\r\n",
        "a.png cat\n  b c.png   café \n",
        "\ufeffa.png\tcat\t\n\t\nb c.png\tcafé\t\n",
        '"a.png";"cat"\n;\n"b c.png";"café"\n',
        "path;label\na.png;cat\nb c.png;café\n",
        "path\tlabel\na.png\tcat\nb c.png\tcafé\n",
        "\ufeffPath , LABEL\r\n\r\na.png, cat \r\n,\r\nb c.png,cafe\u0301",
        'label,note,path\rcat,"x, y",a.png\r"café",,b c.png\r',
    ],
)
def test_a_csv_as_people_save_it(read_csv, text):
    assert read_csv(text) == [("a.png", "cat"), ("b c.png", "café")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\na.png,cat", "line 1: expected the header path,label"),
        ("path,label\n\na.png", "line 3: expected a path and a label"),
        ("path,label\na.png,x\na.png,y", "line 3: expected each image once"),
        ("a.png cat\nb c.png", "line 2: expected an image's path and then its label"),
        ("a.png,cat\nb c.png,cat,dog", "line 2: expected 2 columns"),
        ("a.png,cat\nsub/../a.png,dog", "one file with two labels"),
        ("path,label\ngone.png,x", r"missing.*gone\.png"),
    ],
)
def test_a_bad_csv_names_the_fault(read_csv, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_csv(text)


def test_the_held_out_images_do_not_depend_on_order_and_no_class_is_emptied():
    counts = {"one": 1, "two": 2, "many": 30}
    samples = [Sample(Path(f"{c}/{i}"), c) for c, count in counts.items() for i in range(count)]
    kept, held = hold_out(samples, 0.1)
    assert Counter(s.label for s in held) == {"two": 1, "many": 3}
    assert sorted(kept + held) == sorted(samples)
    assert set(hold_out(samples[::-1], 0.1)[1]) == set(held)


def test_too_many_rows_are_refused_before_any_is_parsed(read_csv):
    with pytest.raises(ValueError, match="20,000,000 rows"):
        read_csv("path,label" + "\n" * 20_000_001)


def test_of_several_numbers_after_a_path_the_first_is_the_label(read_csv):
    assert read_csv("a.png 3 1\nb c.png 4 1") == [("a.png", "3"), ("b c.png", "4")]


def test_a_share_of_zero_holds_nothing_out():
    samples = [Sample(Path(str(number)), "a") for number in range(9)]
    assert hold_out(samples, 0) == (samples, [])
