import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ensemble_plugins.io.faces.pascal import read_detections
from ensemble_plugins.io.faces.scored import MAX_BOX_DETECTIONS
from ensemble_plugins.scoring.boxes import nearest_boxes, nearest_objects, overlaps

TRUTH = "a.jpg 0 0 19 19\na.jpg 50 50 69 69 1\nb 0 0 39 39\nb 60 60 69 69\nc\n"
# A hit, the difficult face, a mistake, a duplicate, a hit. The small face is missed.
FOUND = "a 9 0 0 19 19\na 8 50 50 69 69\nc 7 0 0 9 9\na 6 1 1 19 19\nb.JPG 5 0 0 39 39\n"


def score(cli, *options, truth=TRUTH, found=FOUND, run="json"):
    Path("truth.txt").write_bytes(truth.encode())
    Path("found.txt").write_bytes(found.encode())
    return getattr(cli, run)("score", "boxes", "--data", "truth.txt", *options, "found.txt")


def test_a_worked_example(cli):
    expected = {"average_precision": (1 + 2 / 4) / 3, "recall": 2 / 3, "objects": 3}
    assert score(cli) == pytest.approx(expected)
    saved = "\ufeff" + TRUTH.replace(" ", "\t").replace("\n", "\r\n\r\n")
    assert score(cli, truth=saved) == pytest.approx(expected)
    assert score(cli, "--min-size", 11)["average_precision"] == pytest.approx((1 + 2 / 4) / 2)
    assert score(cli, found="")["average_precision"] == 0


def test_voc_files_score_as_the_text_file_does(cli):
    expected = score(cli)
    Path("xml").mkdir()
    objects = {"a": "", "b": "", "c": "<object><name>dog</name></object>"}
    for name, *values in map(str.split, TRUTH.splitlines()[:-1]):
        keys = "xmin", "ymin", "xmax", "ymax"
        box = "".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, values, strict=False))
        flag = f"<difficult>{len(values) - 4}</difficult>"
        objects[name[0]] += f"<object><name>face</name>{flag}<bndbox>{box}</bndbox></object>"
    for name, text in objects.items():
        Path(f"xml/{name}.xml").write_text(f"<annotation>{text}</annotation>")
    arguments = "score", "boxes", "--data", "xml", "found.txt"
    assert cli.json(*arguments) == expected
    assert "c.xml, object 1" in cli.error(*arguments, "--label", "dog")
    assert "no box of the class 'cat'" in cli.error(*arguments, "--label", "cat")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"truth": "a 0 0 9 9\na 9 9 0 0"}, "truth.txt, line 2"),
        ({"found": "a 1 0 0 9"}, "found.txt, line 1"),
        ({"found": "\nd 1 0 0 9 9"}, "line 2: expected an image that the annotations list"),
    ],
)
def test_a_bad_row_is_named(cli, files, message):
    assert message in score(cli, run="error", **files)


def test_a_file_past_the_limit_is_refused_before_it_is_parsed(cli):
    found = "not a row\n" + "\n" * MAX_BOX_DETECTIONS
    assert "found.txt passes the limit of 5,000,000 rows" in score(cli, run="error", found=found)


def test_the_limit_of_rows_holds_under_two_gigabytes(tmp_path):
    rows = 20_000
    (tmp_path / "found.txt").write_text("a 0.912345 100.25 100.25 219.25 219.25\n" * rows)
    tracemalloc.start()
    read_detections(tmp_path / "found.txt", {"a"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / rows * MAX_BOX_DETECTIONS < 1e9


def test_a_crowded_image_is_matched_in_parts_as_it_is_whole():
    boxes = np.random.default_rng(0).random((2500, 2, 2)).cumsum(1).reshape(-1, 4)
    found, objects = boxes[:1500], boxes[1500:]
    assert (nearest_boxes(found, objects) == nearest_objects(overlaps(found, objects))).all()
