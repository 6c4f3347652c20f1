import tarfile

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from ensemble_plugins.scoring import score_fddb, score_widerface

FACES = "a\n2\n20 20 1.57 30 30 1\n20 10 1.57 100 50 1\nb\n1\n15 15 0 50 50 1\n"
# A hit, a duplicate of it, then a hit on the second image.
FOUND = "a\n2\n20 20 1.57 30 30 0.9\n10 10 40 40 0.8\nb\n1\n15 15 0 50 50 0.7\n"


@pytest.fixture
def fddb(tmp_path):
    (tmp_path / "FDDB-folds").mkdir()
    (tmp_path / "originalPics").mkdir()
    (tmp_path / "FDDB-folds/FDDB-fold-01-ellipseList.txt").write_text(FACES)
    for name in "ab":
        Image.new("L", (160, 120)).save(tmp_path / f"originalPics/{name}.jpg")
    return tmp_path


@pytest.mark.parametrize(
    "text", [FOUND, "\ufeff" + FOUND.replace("\n", " \r\n\r\n").replace(" ", "\t")]
)
def test_fddb_on_a_worked_example(cli, fddb, text):
    (fddb / "found.txt").write_bytes(text.encode())
    scores = cli.json("score", "fddb", "--data", fddb, "--folds", 1, fddb / "found.txt")
    assert scores["tpr@0.1fppi"] == pytest.approx(1 / 3)
    assert scores["tpr@50"] == scores["continuous@50"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n0\n", "leave out 1 of 2"),
        ("a\n1\n1 2 x 4 5\nb\n0", "line 3"),
        ("a\n4\n", "line 2"),
        (
            "a\n1\n50 50 -40 40 1\nb\n0",
            "line 3: expected a width and a height that are not negative",
        ),
        ("a\n0\nb\n1\n15 -15 0 50 50 1", "line 5: expected radii that are not negative"),
    ],
)
def test_bad_fddb_detections_are_explained(cli, fddb, text, message):
    (fddb / "found.txt").write_text(text)
    assert message in cli.error("score", "fddb", "--data", fddb, "--folds", 1, fddb / "found.txt")


def test_widerface_ignores_a_face_of_another_level(tmp_path):
    def cell(value):
        array = np.empty((1, 1), object)
        array[0, 0] = value
        return array

    faces = np.array([[0, 0, 20, 20], [50, 50, 20, 20]])
    lists = {
        "event_list": cell("e"),
        "file_list": cell(cell("a")),
        "face_bbx_list": cell(cell(faces)),
    }
    savemat(tmp_path / "wider_face_val.mat", lists)
    for level, wanted in {"easy": [[1]], "medium": [[2]], "hard": [[1], [2]]}.items():
        savemat(tmp_path / f"wider_{level}_val.mat", {"gt_list": cell(cell(np.array(wanted)))})
    (tmp_path / "e").mkdir()
    (tmp_path / "e/a.txt").write_text("a\n3\n0 0 20 20 0.9\n200 0 20 20 0.8\n50 50 20 20 0.7\n")
    expected = {"easy": 1, "medium": 1 / 2, "hard": (1 + 2 / 3) / 2}
    assert score_widerface(tmp_path, tmp_path) == pytest.approx(expected)
    (tmp_path / "e/a.txt").write_text("a\n1\n20 20 -20 -20 0.9\n")
    with pytest.raises(ValueError, match=r"a\.txt, line 3: .* not negative"):
        score_widerface(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("detector", "expected"),
    [("MTCNN", (0.8581, 0.8820, 0.8963, 0.6745)), ("jfda", (0.8878, 0.8998, 0.8998, 0.6762))],
)
def test_fddb_matches_the_official_evaluator(real_data, detector, expected):
    scores = score_fddb(real_data("fddb"), [real_data(f"references/fddb/{detector}")])
    found = [scores[key] for key in ("tpr@50", "tpr@100", "tpr@284", "continuous@284")]
    assert found == pytest.approx(expected, abs=0.005)


def test_widerface_matches_the_official_evaluator(real_data, tmp_path):
    folder = real_data("references/widerface")
    with tarfile.open(folder / "predictions.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    scores = score_widerface(folder / "ground_truth", next(tmp_path.rglob("0--Parade")).parent)
    assert list(scores.values()) == pytest.approx([0.9325, 0.9128, 0.8297], abs=0.001)
