import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ensemble_plugins
from ensemble_plugins.app.engine.deploy.tables import write_csv
from ensemble_plugins.io.arrays import pictures_in

PIXELS = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize("job", ["classification", "retrieval", "detection"])
def test_arrays_and_tensors_give_what_their_picture_does(demo_run, job):
    model = ensemble_plugins.load(demo_run(job) / "final.pth")
    expected, tensor = model.predict(Image.fromarray(PIXELS)), torch.tensor(PIXELS).permute(2, 0, 1)
    for images in PIXELS, [PIXELS / 255], tensor, tensor[None] / 255:
        assert model.predict(images) == expected
    assert model.predict(np.stack([PIXELS, PIXELS])) == expected * 2


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (PIXELS / 127.5 - 1, "before any normalisation"),
        (PIXELS.astype(np.float32), "from 0 to 1"),
        (np.full((5, 5), np.nan), "nan"),
        (np.zeros((8, 8, 8)), r"shape \(8, 8, 8\)"),
        (np.zeros(5), "is no image"),
    ],
)
def test_an_array_that_is_no_picture_is_refused(array, message):
    with pytest.raises(ValueError, match=message):
        pictures_in(array)


def table_of(*records):
    write_csv(records, text := io.StringIO(), None)
    return list(csv.reader(io.StringIO(text.getvalue())))


def test_a_table_has_a_row_for_each_box_and_keeps_an_image_without_one():
    box = {"label": "+cat", "score": 0.5, "box": [-1.0, 2.0, 3.0, 4.0]}
    assert table_of({"path": "a", "detections": []}, {"path": "b", "detections": [box] * 2}) == [
        ["path", "label", "score", "x1", "y1", "x2", "y2"],
        ["a", *[""] * 6],
        *[["b", "'+cat", "0.5", "-1.0", "2.0", "3.0", "4.0"]] * 2,
    ]
    assert table_of({"path": "a", "vector": [0.5, -1.0]}) == [
        ["path", "v0", "v1"],
        ["a", "0.5", "-1.0"],
    ]


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


def without_checksums(folder):
    path = Path(folder, "export.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "sha256": {}}))


def test_a_classifiers_export_is_never_unpickled(cli, demo_run):
    ensemble_plugins.export(demo_run("classification") / "final.pth", "export")
    without_checksums("export")
    Path("export/model.safetensors").unlink()
    torch.save(Payload(), "export/pytorch_model.bin")
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        ensemble_plugins.load("export")
    assert not Path("marker").exists()


def test_an_embedders_export_opens_without_torchs_loader(cli, demo_run, monkeypatch):
    checkpoint = demo_run("retrieval") / "final.pth"
    ensemble_plugins.export(checkpoint, "export")
    assert (
        str(Path(ensemble_plugins.__file__).parent).encode()
        not in Path("export/model.pt2").read_bytes()
    )
    Path(shutil.copytree("export", "earlier"), "network.json").unlink()
    monkeypatch.setattr(torch.export, "load", None)
    expected, *found = (
        ensemble_plugins.load(source).predict(PIXELS)[0]["vector"]
        for source in (checkpoint, "export", "earlier")
    )
    np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)


@pytest.mark.parametrize("command", ["json", "csv", "search"])
def test_a_damaged_image_gets_a_record_and_fails_the_command_at_its_end(cli, tiny, command):
    tiny(job="retrieval" if command == "search" else "classification")
    arguments = ["predict", "run/final.pth", "data/class0", "--format", command]
    if command == "search":
        cli("index", "run/final.pth", "data/class1", "index")
        arguments = ["search", "index", "data/class0", "--draw", "drawn"]
    damaged = Path("data/class0/0.png")
    damaged.write_bytes(damaged.read_bytes()[:500])
    status, out, err = cli._run(arguments)
    lines = out.splitlines()
    first, *rest = csv.DictReader(lines) if command == "csv" else map(json.loads, lines)
    assert (status, len(rest), first["path"]) == (1, 11, str(damaged))
    assert "truncated" in first["error"]
    assert first["error"] in err
    assert all(r.get("label", r.get("neighbours")) and not r.get("error") for r in rest)
