"""Photos that are far larger than their objects."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.models import BaseDetector
from mmdet.registry import DATASETS, MODELS
from mmdet.structures import DetDataSample
from mmdet.utils import register_all_modules
from mmengine.structures import InstanceData
from scipy import ndimage

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.detection.from_data import scale_of
from tests.app.jobs.detection.test_fine_tuning import RTMDET, SMALL, configured, write_voc  # noqa: F401

DEFAULT = "detection/gfl"
STRIP = (5000, 250), [("a", x, 100, x + 15, 115) for x in range(100, 5000, 700)]


class Blobs(BaseDetector):
    """Finds each bright patch, also one that the image's edge cuts."""

    test_cfg = None
    loss = _forward = extract_feat = None

    def predict(self, images, samples, rescale=True):
        self.largest = max(getattr(self, "largest", 0), *images.shape[2:])
        spans = ndimage.find_objects(ndimage.label(images[0, 0])[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in spans]).view(-1, 4)
        ones = torch.ones(len(boxes))
        samples[0].pred_instances = InstanceData(bboxes=boxes, scores=ones, labels=ones.long())
        return samples


@pytest.mark.parametrize("shape", [(300, 420), (40, 1000), (90, 90)])
def test_every_object_is_found_once_and_whole(monkeypatch, shape):
    register_all_modules()
    monkeypatch.setitem(MODELS.module_dict, "Blobs", Blobs)
    tiles = {"type": "Blobs", "size": 96, "overlap": 24}
    detector = MODELS.build({"type": "TiledDetector", "tiles": tiles})
    image = torch.zeros(1, 3, *shape)
    corners = [(x, y) for x in range(0, shape[1] - 16, 19) for y in range(0, shape[0] - 16, 23)]
    for x, y in corners:
        image[..., y : y + 16, x : x + 16] = 1
    sample = DetDataSample(metainfo={"img_shape": shape, "scale_factor": (0.5, 0.5)})
    found = detector.predict(image, [sample])[0].pred_instances.bboxes.tolist()
    assert sorted(found) == [[2 * x, 2 * y, 2 * x + 32, 2 * y + 32] for x, y in corners]
    assert detector.largest <= 96


@pytest.mark.parametrize(("name", "options"), [(DEFAULT, SMALL), (RTMDET, {"load_from": None})])
def test_objects_in_a_long_strip_keep_their_size(tmp_path, write_voc, name, options):  # noqa: F811
    config = configured(name, write_voc(tmp_path, *STRIP), options)
    register_all_modules()
    assert DATASETS.build(config.test_dataloader.dataset)[0]["inputs"].shape == (3, 250, 5000)
    np.random.seed(0)
    dataset = DATASETS.build(config.train_dataloader.dataset)
    samples = [dataset[0] for _ in range(20)]
    assert max(max(each["inputs"].shape) for each in samples) <= config.model.tiles.size
    heights = torch.cat([each["data_samples"].gt_instances.bboxes.heights for each in samples])
    assert len(heights) >= 8
    assert 10 < heights.median() < 25


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ([], {"tiles": False}),
        ([], {"test_dataloader.dataset.pipeline.1.scale": (640, 640)}),
        ([], {"train_dataloader.dataset.pipeline.2.scale": (640, 640)}),
        ([("b", 0, 0, 3000, 250)], {}),  # which no tile could hold
    ],
)
def test_whole_photos_are_kept_on_request_and_for_large_objects(tmp_path, write_voc, more, options):  # noqa: F811
    config = configured(DEFAULT, write_voc(tmp_path, STRIP[0], STRIP[1] + more), SMALL | options)
    assert "tiles" not in config.model


def test_tiles_go_from_training_into_a_test_and_an_export(cli, write_voc, python):  # noqa: F811
    data = "--data", write_voc(Path("data"), (2000, 100), [("a", 1900, 40, 1916, 56)])
    options = ["train_cfg.max_epochs=1", "teachers=None", "model.test_cfg.score_thr=0"]
    options += ["model.backbone.model_name=test_resnet", "model.backbone.pretrained=False"]
    given = *data, "--cfg-options", *options, "test_cfg.shares=[]"
    trained = cli.json("train", DEFAULT, "--work-dir", "run", *given)
    assert Checkpoint.read("run/final.pth").config["model"]["type"] == "TiledDetector"
    for tested in (DEFAULT, "run/final.pth", *given), ("run/final.pth", "run/final.pth", *data):
        assert cli.json("test", *tested)["flops"] == trained["flops"] < 1e10
    assert "predicts in tiles" in cli.error("export", "run/final.pth", "boxes", "--onnx-boxes")
    cli("export", "run/final.pth", "export")
    small = write_voc(Path("small"))
    for start in "run/final.pth", "export/model.pth":  # new data decides anew
        assert configured(start, small).model.type == "GFL"
        assert (
            configured(start, data[1]).train_dataloader.dataset.pipeline[2]["type"]
            == "ObjectWindow"
        )
    cli("merge", *["run/final.pth"] * 2, "--config", DEFAULT, "--work-dir", "merged", *given)
    merged, one = (Checkpoint.read(f"{name}/final.pth").config for name in ("merged", "run"))
    assert merged["model"]["tiles"] == one["model"]["tiles"]
    assert scale_of(merged, "test") == scale_of(one, "test")
    (predicted,) = cli.lines("predict", "run/final.pth", "data/test/3.jpg")
    script = (
        "import sys; from mmengine import Config; config = Config.fromfile('export/config.py');"
        "from mmdet.apis import inference_detector, init_detector;"
        "model = init_detector(config, 'export/model.pth', device='cpu');"
        "found = inference_detector(model, 'data/test/3.jpg').pred_instances;"
        "assert 'ensemble_plugins' not in sys.modules; print(found.scores.sum().item())"
    )
    total = float(python("-c", script, fresh=True).stdout.split()[-1])
    assert total == pytest.approx(sum(each["score"] for each in predicted["detections"]), rel=0.01)
