import pytest

from ensemble_plugins.io.labels.samples import read_labelled


@pytest.fixture
def read_csv(tmp_path):
    def read(text):
        (tmp_path / "sub").mkdir()
        (tmp_path / "a.png").touch()
        (tmp_path / "b c.png").touch()
        (tmp_path / "list.csv").write_bytes(text.encode() if isinstance(text, str) else text)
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
        "filename,label\na.png,cat\nb c.png,café\n",
        "file_name,label\na.png,cat\nb c.png,café\n",
        "Image,Class\na.png,cat\nb c.png,café\n",
        "id,image_id,label\n1,a,cat\n2,b c,café\n",
        "sep=;\nMy photos, by class;\n\npath;label\na.png;cat\nb c.png;café\n",
        "path,label\nC:\\Users\\me\\A.PNG,cat\nC:\\Users\\me\\b c.png,café\n",
        "path,label\na.png,cat\nb c.png,café\n".encode("cp1252"),
        "path\tlabel\r\na.png\tcat\r\nb c.png\tcafé\r\n".encode("utf-16"),
    ],
)
def test_a_csv_as_people_save_it(read_csv, text):
    assert read_csv(text) == [("a.png", "cat"), ("b c.png", "café")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("photo,kind\na.png,cat", "line 1: expected a header such as path,label.*--columns"),
        ("path,label\n\na.png", "line 3: expected a path and a label"),
        ("path,label\na.png,x\na.png,y", "line 3: one image has several labels.*Only a classifier"),
        ("a.png cat\nb c.png", "line 2: expected an image's path and then its label"),
        ("a.png,cat\nb c.png,cat,dog", "line 2: expected 2 columns"),
        ("a.png,cat\nsub/../a.png,dog", "one file with two labels"),
        ("path,label\ngone.png,x", r"missing.*gone\.png"),
        ("file,class,category\na.png,x,y", "'class' and 'category' could both be the label"),
        ("path,label,split\na.png,x,fold3", "line 2: expected one of train, training, val"),
        ("path,label\na.png,Cat\nb c.png,cat", "'Cat'.* and 'cat'.* could be one class or two"),
        ("path,label\na.png,1\nb c.png,01", "'1'.* and '01'.* could be one class or two"),
        ("a.png cat train\nb c.png dog train", "a comma between the columns"),
    ],
)
def test_a_bad_csv_names_the_fault(read_csv, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_csv(text)


def test_too_many_rows_are_refused_before_any_is_parsed(read_csv):
    with pytest.raises(ValueError, match="20,000,000 rows"):
        read_csv("path,label" + "\n" * 20_000_001)


def test_of_several_numbers_after_a_path_the_first_is_the_label(read_csv):
    assert read_csv("a.png 3 1\nb c.png 4 1") == [("a.png", "3"), ("b c.png", "4")]
