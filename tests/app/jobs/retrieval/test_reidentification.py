from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from ensemble_plugins.app.jobs.retrieval.dataset import RetrievalImages
from ensemble_plugins.app.jobs.retrieval.metric import RetrievalMetric

MARKET = ("bounding_box_train", "query", "bounding_box_test")
ROWS = [
    *(("train", f"{i:04d}", camera) for i in range(1, 9) for camera in (1, 1, 2, 2)),
    *(("query", f"{i:04d}", 1) for i in (11, 12, 13)),
    *(("gallery", f"{i:04d}", camera) for i in (0, 11, 12, 13) for camera in (1, 2)),
    ("gallery", "-1", 1),
]


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.randint(256, size=(16, 8, 3), dtype=np.uint8)).save(path)


def as_folders(folders=MARKET, name="{label}_c{camera}s1_{number:06d}_00.jpg"):
    places = dict(zip(("train", "query", "gallery"), folders, strict=True))
    for number, (split, label, camera) in enumerate(ROWS):
        save(Path("set", places[split], name.format(label=label, camera=camera, number=number)))
    save(Path("set/gt_bbox/0001_c1s1_001051_00.jpg"))
    Path("set", folders[0], "Thumbs.db").write_text("")
    return "set"


def as_table(header="path,label,split,camera", spelling="{}"):
    lines = [header]
    for number, (split, label, camera) in enumerate(ROWS):
        save(Path(f"{number}.png"))
        camera = spelling.format(camera) if split == "query" else camera
        lines.append(f"{number}.png,{label},{split},{camera}")
    Path("set.csv").write_text("\n".join(lines))
    return "set.csv"


def scored(dataset):
    """Score vectors that tell the camera first, and only then the identity."""
    facts = default_collate([dataset[i]["data_samples"] for i in range(len(dataset))])
    cameras = torch.tensor([int(float(sample.camera or 0)) for sample in dataset.samples])
    vectors = torch.cat([2 * torch.eye(3)[cameras], torch.eye(9)[facts["label"]]], 1)
    metric = RetrievalMetric()
    metric.process({"data_samples": facts}, [{"vector": v, "sizes": (12,)} for v in vectors])
    return metric.compute_metrics(metric.results)


@pytest.mark.parametrize(
    "write",
    [
        as_folders,
        lambda: as_folders(
            ("image_train", "image_query", "image_test"), "{label}_c00{camera}_{number}_0.jpg"
        ),
        lambda: as_folders(
            ("train", "query", "gallery"), "{label}/{label}_c{camera}_f{number}.jpg"
        ),
        as_table,
        lambda: as_table("Image,Person ID,Subset,cam_id", "0{}.0"),
    ],
)
def test_a_match_from_the_same_camera_does_not_count(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = write()
    test = RetrievalImages(root, "test", size=8)
    assert [sum(getattr(s, side) for s in test.samples) for side in ("query", "gallery")] == [3, 8]
    scores = scored(test)  # three others from the query's camera come before its one match
    assert (scores["recall@1"], scores["map"], scores["queries"]) == (0, 1 / 4, 3)
    assert scored(RetrievalImages(root, "val", size=8))["recall@1"] == 0
    assert len(RetrievalImages(root, "trainval", size=8)) == 32
    assert len(RetrievalImages(root, "all", size=8).metainfo["classes"]) == 11


def test_an_image_may_be_both_a_query_and_in_the_gallery(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = Path(as_table())
    rows = table.read_text().split("\n")
    again = [row.replace("query", "gallery") for row in rows if "query" in row]
    table.write_text("\n".join(rows + again))
    test = RetrievalImages(str(table), "test", size=8)
    assert (len(test), scored(test)["queries"], scored(test)["map"]) == (
        11,
        3,
        pytest.approx(1 / 6),
    )


def test_a_scored_image_with_no_camera_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"no camera \(3\): 32.png"):
        RetrievalImages(as_table(spelling=""), "test", size=8)
