import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from PIL import Image, ImageDraw
from skimage import color, data
from skimage.data import astronaut

from ensemble_plugins.detection.acf import shapes
from ensemble_plugins.detection.acf.batches import FaceWindows
from ensemble_plugins.detection.acf.channels import (
    FACE,
    ChannelSampler,
    gradient_histograms,
    mirrored,
    to_luv,
)
from ensemble_plugins.detection.acf.erasing import erase
from ensemble_plugins.detection.acf.inspection import block_maps, feature_correlation
from ensemble_plugins.detection.acf.mining import hard_negatives
from ensemble_plugins.detection.acf.pyramid import Pyramid
from ensemble_plugins.detection.acf.refiner import FaceRefiner, raster_iou
from ensemble_plugins.detection.acf.templates import PoseTemplates
from ensemble_plugins.io.faces.fddb import bounding_boxes

PHOTO = torch.from_numpy(data.astronaut()[:192, 128:288, ::-1].copy()).permute(2, 0, 1)


def build(kernels=(5, 5), head=None, dropout=0.0, **grid):
    register_all_modules()
    widths = [8] * len(kernels)
    config = {
        "type": "ACFDetector",
        "backbone": {"type": "ACFNet", "widths": widths, "kernels": kernels, "dropout": dropout},
        "bbox_head": {"type": "PoseTemplates", **(head or {})},
        "grid": grid,
        "test_cfg": {"bfloat16": False},
    }
    detector = MODELS.build(config)
    for parameter in detector.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return detector


def test_luv_is_scikit_images():
    rgb = np.random.default_rng(0).random((8, 8, 3)) ** 3
    xyz = rgb @ color.colorconv.xyz_from_rgb.T  # without the gamma
    ours = to_luv(torch.from_numpy(255 * rgb).flip(2).permute(2, 0, 1))
    np.testing.assert_allclose(ours.permute(1, 2, 0), color.xyz2luv(xyz), atol=0.1)


def test_histograms_match_a_loop_over_pixels():
    light = torch.rand(1, 12, 16)
    triangle = torch.tensor([1.0, 2, 1]) / 4
    smooth = F.conv2d(light[None], (triangle[:, None] * triangle)[None, None])[0, 0].numpy()
    down, across = (part[1:-1, 1:-1] for part in np.gradient(smooth))
    expected = np.zeros((6, 2, 3))
    for (y, x), magnitude in np.ndenumerate(np.hypot(down, across)):
        position = (math.degrees(math.atan2(down[y, x], across[y, x])) + 90) % 180 / 30
        for orientation, vote in (
            (int(position), 1 - position % 1),
            (int(position) + 1, position % 1),
        ):
            expected[orientation % 6, y // 4, x // 4] += vote * magnitude / 16
    np.testing.assert_allclose(gradient_histograms(light)[0], expected, atol=1e-6)


def test_mirrored_channels_are_those_of_the_mirror_image():
    straight = ChannelSampler(PHOTO).cut([[60, 90, 7, 0.3]], 20, 20)
    flipped = ChannelSampler(PHOTO.flip(2)).cut([[100, 90, 7, -0.3]], 20, 20)
    torch.testing.assert_close(mirrored(straight), flipped, atol=2e-3, rtol=0)


def test_a_blurred_cut_loses_fine_stripes_and_keeps_their_colour():
    image = ChannelSampler((255 * (torch.arange(160) // 2 % 2)).expand(3, 160, 160))
    sharp, blurred = (image.cut([[80, 80, 4, 0]], 20, 20, blur) for blur in (0, 2))
    flat = ChannelSampler(torch.zeros(3, 160, 160)).cut([[80, 80, 4, 0]], 20, 20)
    assert (sharp[:, 3] > flat[:, 3] + 1).all()
    torch.testing.assert_close(
        blurred, torch.cat([sharp[:, :3], flat[:, 3:]], 1), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("kernels", [(5, 5), (3, 1), (3, 3, 3, 3)])
def test_a_window_scores_the_same_in_the_pyramid_as_cut_alone(kernels):
    detector, image = build(kernels, {"yaws": 2}), ChannelSampler(PHOTO)
    pyramid = Pyramid(image, 40, 8)
    dense = detector.scan(pyramid).amax(0)
    rows, columns = (part[::97] for part in (pyramid.levels >= 0).nonzero(as_tuple=True))
    faces = pyramid.faces(rows, columns)
    assert len(faces[:, 3].unique()) > 10
    windows = image.cut([[x, y, 2 * h / FACE, 0] for x, y, _, h, _ in faces.tolist()], 20, 20)
    torch.testing.assert_close(pyramid.windows(rows, columns), windows, atol=5e-3, rtol=0)
    alone = block_maps(detector, windows).sum((1, 2))
    torch.testing.assert_close(dense[rows, columns], alone, atol=1e-2, rtol=0)


def test_templates_are_a_convolution():
    head, features = PoseTemplates(4, 12, yaws=2, rolls=(-35, 35)), torch.randn(2, 4, 15, 17)
    torch.nn.init.normal_(head.bias)
    torch.testing.assert_close(head(features), F.conv2d(features, head.weight, head.bias))


def test_a_window_trains_the_best_template_that_fits_its_pose():
    head = PoseTemplates(1, 12, yaws=5, rolls=(0, -35, 35))
    scores = torch.arange(15.0).expand(5, -1)
    poses = torch.tensor([[0, 5], [-120, -30], [45, 20], [math.nan, -20], [math.nan, math.nan]])
    assert head.assign(scores, poses.deg2rad()).tolist() == [2, 5, 13, 9, 14]


@pytest.mark.parametrize(("size", "weight"), [(2, 1.0), (5, 0.5), (2, 0.0)])
def test_the_loss_is_the_published_formula(size, weight):
    detector = build(block_size=size, weight=weight, deep_supervision=0.5)
    windows, signs = torch.randn(4, 10, 20, 20), torch.tensor([1.0, 1, -1, -1])
    batch = {"signs": [signs], "poses": [torch.full((4, 2), math.nan)]}
    losses, grid, head = detector.loss([windows], batch), detector.grid, detector.bbox_head
    hidden, last = detector.extract_feat(windows)

    def published(features, template, bias, offsets):
        starts = range(0, features.shape[2], size)
        parts = [
            (features * template)[..., y : y + size, x : x + size].sum((1, 2, 3))
            for y in starts
            for x in starts
        ]
        parts = torch.stack(parts) + (bias / len(parts) + offsets - offsets.mean()).T
        blocks = F.relu(1 / len(parts) - signs * parts).sum(0)
        return (F.relu(1 - signs * parts.sum(0)) + weight * blocks).mean()

    expected = published(last, head.weight, head.bias, grid.offsets[0])
    torch.testing.assert_close(losses["loss_cls"], expected)
    expected = published(hidden, grid.templates[0], grid.biases[0], grid.offsets[1])
    torch.testing.assert_close(losses["loss_layer0"], 0.5 * expected)


def test_dropout_drops_its_share_and_keeps_the_mean():
    network, windows = build(dropout=0.25).backbone, torch.randn(32, 10, 20, 20)
    dropped, whole = network(windows)[-1], network.eval()(windows)[-1]
    assert (dropped[whole > 0] == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(dropped[dropped > 0], whole[dropped > 0] / 0.75)


def test_erasing_fills_one_rectangle_of_the_faces_box():
    torch.manual_seed(0)
    erased = erase(torch.zeros(2000, 1, 20, 20), torch.ones(1, 1, 20, 20), 0.25)[:, 0] > 0
    assert torch.equal(erased, erased.any(2, keepdim=True) & erased.any(1, keepdim=True))
    assert not erased[:, :2].any()
    assert not erased[:, :, 15:].any()
    shares = erased.sum((1, 2)) / (15 * 10)
    assert (shares > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert shares[shares > 0].mean() == pytest.approx(0.3, abs=0.02)


def test_nms_removes_a_small_box_inside_a_large_one():
    boxes = torch.tensor([[0.0, 0, 100, 100], [10, 10, 30, 30], [95, 0, 125, 30], [200, 0, 210, 9]])
    assert shapes.suppress(boxes, 0.3, 10) == [0, 2, 3]
    assert shapes.suppress(boxes, 0.3, 2) == [0, 2]


def test_faces_keep_their_ellipses_box():
    ellipses = torch.tensor([[30, 20, -1.3, 50, 60], [30, 20, 1.2, 5, 6]])
    faces = shapes.from_ellipses(ellipses)
    assert faces[:, 4].abs().max() < 0.4
    for each in ellipses, shapes.to_ellipses(faces):
        np.testing.assert_allclose(shapes.to_boxes(faces), bounding_boxes(each.numpy()), atol=1e-4)


@pytest.mark.parametrize("shape", ["box", "ellipse"])
def test_the_raster_iou_of_nested_shapes_is_their_ratio_of_areas(shape):
    outer = torch.tensor([[0.1, 0, 0.8, 1.2, 0]])
    inner = outer * torch.tensor([1, 1, 0.7, 0.7, 1])
    assert raster_iou(inner, outer, shape).item() == pytest.approx(0.49, abs=0.02)


@pytest.mark.parametrize(("shape", "loss"), [("ellipse", "iou"), ("box", "squared")])
def test_the_refiner_learns_a_face(shape, loss):
    refiner, image = FaceRefiner(shape, loss, (4, 4, 4), 32, 0), ChannelSampler(PHOTO)
    crop, target = image.cut([[80, 90, 2, 0]], 40, 40), torch.tensor([[0.2, -0.1, 0.8, 1.1, 0]])
    optimiser = torch.optim.Adam(refiner.parameters(), 0.01)
    for _ in range(80):
        optimiser.zero_grad()
        refiner.loss(crop, target).backward()
        optimiser.step()
    found = refiner.refine(image, torch.tensor([[80.0, 90, 20, 30, 0]]))
    torch.testing.assert_close(found, torch.tensor([[86.0, 87, 24, 33, 0]]), atol=1, rtol=0)


def test_a_crops_target_lies_on_its_face(tmp_path):
    image = Image.new("RGB", (300, 300))
    ImageDraw.Draw(image).ellipse((120, 100, 180, 200), "white")
    (tmp_path / "FDDB-folds").mkdir()
    (tmp_path / "originalPics").mkdir()
    image.rotate(-20).save(tmp_path / "originalPics/a.jpg")
    listing = f"a\n1\n50 30 {math.radians(-70)} 150 150 1\n"
    (tmp_path / "FDDB-folds/FDDB-fold-08-ellipseList.txt").write_text(listing)
    register_all_modules()
    source = {"type": "FDDBDataset", "pipeline": [{"type": "LoadImageFromFile"}]}
    item = FaceWindows(source, str(tmp_path), "val", crops=8, rolls=(35,), random_negatives=9)[0]
    batch = item["data_samples"]

    def moments(channels):
        points = (channels[0] > 0).nonzero().flip(1) - (channels.shape[1] - 1) / 2
        spread, axes = torch.linalg.eigh(points.T.cov())
        roll = -(axes[0, 1] / axes[1, 1]).atan()
        return torch.cat([points.mean(0) / FACE, 2 * spread.sqrt() / FACE, roll[None]])

    found = torch.stack([moments(crop) for crop in batch["crops"]])
    torch.testing.assert_close(found, batch["faces"], atol=0.06, rtol=0)
    rolls = torch.stack([moments(window)[4] for window in item["inputs"][:8]])
    torch.testing.assert_close(rolls, batch["poses"][:8, 1], atol=0.1, rtol=0)


def test_mining_takes_the_best_background_and_never_a_face():
    detector, image = build().eval(), ChannelSampler(PHOTO)
    pyramid = Pyramid(image, 50, 2)
    best = pyramid.best(detector.scan(pyramid).amax(0), -math.inf, 1)
    record = {"img": PHOTO.permute(1, 2, 0).numpy(), "ori_shape": (192, 160)}
    windows, scores = hard_negatives(detector, record, 50, 5)
    assert torch.equal(windows[:1], pyramid.windows(*best).bfloat16())
    record["instances"] = [{"bbox": shapes.to_boxes(pyramid.faces(*best))[0].tolist()}]
    assert hard_negatives(detector, record, 50, 5)[1].max() < scores[0]


def test_feature_correlation_is_numpys():
    features = torch.randn(50, 3, 2, 1)
    expected = sum(abs(np.corrcoef(features[:, :, y, 0].T)).sum() - 3 for y in range(2))
    assert feature_correlation(features) == pytest.approx(expected, rel=1e-4)


def test_a_tiny_image_is_searched_and_a_huge_search_is_refused():
    assert (Pyramid(ChannelSampler(PHOTO[:, :1, :3]), 60, 8).levels >= 0).sum() == 1
    with pytest.raises(ValueError, match="min_face"):
        Pyramid(ChannelSampler(PHOTO), 1, 8)


def test_resampled_scales_are_close_to_computed_ones():
    photo = torch.from_numpy(astronaut()[::2, ::2].copy()).permute(2, 0, 1)
    exact, fast = (Pyramid(ChannelSampler(photo), 40, 4, every) for every in (1, 4))
    assert fast.levels.equal(exact.levels)
    rows, columns = (exact.levels == 2).nonzero()[:1].unbind(1)
    assert fast.windows(rows, columns).equal(exact.windows(rows, columns))
    pairs = torch.stack([exact.canvas[0].flatten(1), fast.canvas[0].flatten(1)], 1)
    likeness = [torch.corrcoef(pair)[0, 1] for pair in pairs]
    assert min(likeness[:3]) > 0.95
    assert 0.7 < min(likeness) < 1
