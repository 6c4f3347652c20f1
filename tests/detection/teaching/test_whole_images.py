"""A teacher's one map of an image, cut to each view."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from mmcv.transforms import Compose
from mmdet.registry import TRANSFORMS
from mmdet.utils import register_all_modules
from PIL import Image

from ensemble_plugins.app.engine.config.editing import baseline_of
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.teachers import set_teachers, trace_views
from ensemble_plugins.detection import TaughtDetector
from ensemble_plugins.detection.data.dataset import load_image
from ensemble_plugins.detection.teaching.config import TRACE_KEYS
from ensemble_plugins.detection.teaching.whole_images import WholeImages, is_traced
from ensemble_plugins.teachers.teacher import Teacher

RESIZE = {"type": "Resize", "scale": (192, 192), "keep_ratio": True}
CROP = {"type": "RandomCrop", "crop_size": (128, 96)}
FLIP = {"type": "RandomFlip", "prob": 1.0}


class Pixels(torch.nn.Module):
    def forward(self, images):
        return [F.avg_pool2d(images, 2)]


@pytest.fixture
def view(tmp_path):
    """Red rises to the right and green downwards, so a pixel's colour says where it was."""
    register_all_modules()
    np.random.seed(0)
    ys, xs = np.mgrid[:160, :240]
    Image.fromarray(np.dstack([xs, ys, 0 * xs]).astype("uint8")).save(tmp_path / "a.png")
    boxes = [[20, 30, 200, 120], [100, 60, 150, 110]]
    instances = [{"bbox": box, "bbox_label": 0, "ignore_flag": 0} for box in boxes]

    def make(*steps, keys=(*TRACE_KEYS, "img_shape")):
        pack = {"type": "PackDetInputs", "meta_keys": keys}
        record = load_image({"img_path": str(tmp_path / "a.png"), "instances": instances})
        return Compose([{"type": "LoadAnnotations"}, *steps, pack])(record)

    return make


@pytest.mark.parametrize("steps", [[RESIZE], [RESIZE, CROP, FLIP], [FLIP, CROP, RESIZE]])
def test_a_recalled_map_shows_what_the_view_does(view, steps):
    packed, whole = view(*steps), WholeImages(Teacher(Pixels(), {}), 192)
    images = packed["inputs"][None].flip(1) / 255
    with torch.autocast("cpu"):
        assert whole.can_recall(packed["data_samples"])
        maps, inside = whole.recall([packed["data_samples"]], images)
    assert inside.all()
    torch.testing.assert_close(maps, F.avg_pool2d(images, 8), atol=2 / 255, rtol=0)


def test_a_pipelines_padding_is_not_taught(view):
    packed = view(RESIZE, {"type": "Pad", "size": (192, 192)})
    whole = WholeImages(Teacher(Pixels(), {}), 192)
    _, inside = whole.recall([packed["data_samples"]], packed["inputs"][None])
    assert inside[0, 0].all(1).tolist() == [True] * 16 + [False] * 8


@pytest.mark.parametrize(
    "step",
    [
        {"type": "CachedMosaic", "img_scale": (128, 128), "max_cached_images": 5},
        {"type": "Expand", "prob": 1, "ratio_range": (2, 3)},
    ],
)
def test_a_step_that_leaves_no_record_is_found_out(view, step):
    step = TRANSFORMS.build(step)
    samples = [view(step, RESIZE)["data_samples"] for _ in range(6)]  # a mosaic first collects five
    assert not is_traced(samples[-1])


@pytest.mark.parametrize(
    ("keys", "room", "expected"),
    [
        ((*TRACE_KEYS, "img_shape"), 1, [(1, 3, 64, 96)]),
        ((*TRACE_KEYS, "img_shape"), 0, [(1, 3, 96, 128)] * 3),
        (("img_path", "img_shape"), 1, [(1, 3, 96, 128)] * 3),
    ],
)
def test_a_teacher_sees_an_image_once_or_else_each_batch(view, monkeypatch, keys, room, expected):
    monkeypatch.setattr("ensemble_plugins.detection.teaching.whole_images._MOST_BYTES", room)
    student = baseline_of(load_config("detection/grid_demo")).model
    taught, seen = TaughtDetector(student, [timm.create_model("test_resnet")], whole_size=96), []
    taught.teachers.teachers[0].network.register_forward_pre_hook(lambda _, x: seen.extend(x))
    for _ in range(3):
        views = [view(RESIZE, CROP, keys=keys) for _ in range(2)]
        batch = {key: [each[key] for each in views] for key in views[0]}
        taught.loss(*taught.data_preprocessor(batch, True).values())["loss_teachers"].backward()
    assert [each.shape for each in seen] == expected
    assert all(each.grad.any() for each in taught.projections.parameters())


@pytest.mark.parametrize(("scale", "side"), [(256, 320), (640, 640), (1333, 1024)])
def test_train_traces_the_views_and_shows_the_teacher_no_less_than_the_student(scale, side):
    option = f"test_dataloader.dataset.pipeline.1.scale=({scale},200)"
    config = load_config("detection/taught_atss", [option])
    set_teachers(config, None)
    trace_views(config)
    assert config.model.whole_size == side
    assert {*TRACE_KEYS, "img_shape"} < set(config.train_dataloader.dataset.pipeline[-1].meta_keys)
