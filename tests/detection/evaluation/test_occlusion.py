import json

import numpy as np
import pytest
import torch

from ensemble_plugins.detection import RandomObjectErasing
from ensemble_plugins.detection.data.occluders import PLACEMENTS, cover
from ensemble_plugins.detection.evaluation.found import Found
from ensemble_plugins.detection.evaluation.recall import (
    recall_by_level,
    roc_of,
    with_overlap_levels,
)

BOXES = np.array([[10.0, 20, 110, 170], [150, 50, 250, 150]])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_occluders_cover_the_share_grow_in_place_and_show_no_object(placement):
    image, donor = np.zeros((200, 300, 3), np.uint8), np.full((400, 400, 3), 9, np.uint8)
    donor[:100] = 200
    face = np.array([[0.0, 0, 400, 100]])
    for seed in range(5):
        small, large = (
            cover(image, BOXES, donor, face, share, placement, np.random.default_rng(seed))[..., 0]
            for share in (0.2, 0.4)
        )
        assert set(np.unique(large)) == {0, 9}
        assert (large >= small).all()
        for left, top, right, bottom in BOXES.astype(int):
            assert (large[top:bottom, left:right] > 0).mean() == pytest.approx(0.4, abs=0.015)
            large[top:bottom, left:right] = 0
        assert not large.any()
    assert not image.any()


def test_erasing_stays_inside_the_boxes():
    results = {"img": np.zeros((200, 300, 3), np.uint8), "gt_bboxes": BOXES[:1]}
    erased = RandomObjectErasing(prob=1, share=(0.3, 0.3))(results)["img"].any(2)
    assert erased.sum() == erased[20:170, 10:110].sum() == pytest.approx(4500, rel=0.04)
    assert not RandomObjectErasing(prob=0)(results)["img"].any()


def test_recall_on_a_worked_example():
    def face(x, level, ignored=0):
        box = [x, 0, x + 10, 10]
        return {"bbox": box, "bbox_label": 0, "ignore_flag": ignored, "occlusion": level}

    faces = [face(0, "none"), face(20, "heavy"), face(40, "heavy"), face(60, "none", ignored=1)]
    # A hit, the ignored face, a duplicate, a hit, the wrong class, a hit.
    lefts = torch.tensor([0.0, 60, 1, 20, 40, 40])[:, None] * torch.tensor([1, 0, 1, 0])
    instances = {
        "bboxes": lefts + torch.tensor([0, 0, 10, 10]),
        "scores": torch.tensor([6.0, 5, 4, 3, 2, 1]),
        "labels": torch.tensor([0, 0, 0, 0, 1, 0]),
    }
    records, found = [{"instances": faces}], [Found.of(instances)]
    assert [roc_of(records, found).threshold(fppi) for fppi in (0, 1, 2)] == [6, 3, 1]
    assert recall_by_level(records, found, 2) == {"none": 1, "heavy": 0.5}


def test_the_report_uses_the_metrics_threshold_and_occluders_cost_recall(cli, demo_run):
    run = demo_run("detection")
    options = "--cfg-options", "test_cfg.shares=[0.4,1]"
    report = cli.json("test", "detection/grid_demo", run / "final.pth", *options)
    trained = json.loads((run / "metrics.json").read_text())
    assert report["occlusion/covered0"] == report["tpr@0.1fppi"]
    assert report["occlusion/covered40"] == trained["occlusion/covered40"]
    assert report["occlusion/covered100"] < report["occlusion/covered0"]


def test_recall_is_told_apart_on_boxes_that_another_overlaps():
    boxes = np.array([[0.0, 0, 10, 10], [6, 0, 46, 10], [50, 0, 60, 10]])  # 40%, 10% and none
    record = with_overlap_levels({"instances": [{"bbox": b, "bbox_label": 0} for b in boxes]})
    found = Found(np.ones(2), np.zeros(2), boxes[:2])
    assert recall_by_level([record], [found], 0.5) == {"overlapped": 1, "clear": 0.5}
