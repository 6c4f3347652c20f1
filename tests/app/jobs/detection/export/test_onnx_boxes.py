"""The ONNX model from an image to boxes, against mmdet's own prediction."""

import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.hub import get_config
from PIL import Image

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.detection.export.onnx_boxes import write_onnx_boxes
from ensemble_plugins.app.jobs.detection.export.onnx_graphs import Prepare
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.detection.data.dataset import with_image

JOB = DetectionJob()
FIT = {"type": "Resize", "scale": (160, 96), "keep_ratio": True}
PAD = {"type": "Pad", "size": (128, 128), "pad_val": {"img": (104, 116, 124)}}  # no object
HEADS = {
    "GridRetinaHead": ("retinanet/retinanet_r50_fpn_1x_coco.py", [FIT]),
    "GridFCOSHead": ("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", [FIT]),
    "GridGFLHead": ("gfl/gfl_r50_fpn_1x_coco.py", [FIT]),
    "GridATSSHead": ("atss/atss_r50_fpn_1x_coco.py", [FIT]),
    "GridRTMDetHead": ("rtmdet/rtmdet_tiny_8xb32-300e_coco.py", [FIT | {"scale": (128, 128)}, PAD]),
}
SHAPES = (160, 96), (53, 211), (1083, 1920), (31, 17), (300, 300)


def checkpoint_of(kind, folder, steps=None, **test_cfg):
    """Return mmdet's own detector, shrunk, with random weights that find nothing in its mean."""
    register_all_modules()
    model = get_config(f"mmdet::{HEADS[kind][0]}").model
    model.backbone = {"type": "TimmBackbone", "model_name": "test_resnet"}
    priors = model.bbox_head.get("anchor_generator", model.bbox_head)
    if kind != "GridRetinaHead":  # each level is slow to trace
        priors.strides = priors.strides[:3]
    widths = MODELS.build(model.backbone).model.feature_info.channels()
    model.neck = {"type": "FPN", "in_channels": widths, "out_channels": 32}
    model.neck["num_outs"] = len(priors.strides)
    sizes = {"num_classes": 3, "in_channels": 32, "feat_channels": 32, "stacked_convs": 1}
    model.bbox_head.update(type=kind, norm_cfg={"type": "BN"}, **sizes)
    model.test_cfg.update({"score_thr": 0.3, "nms_pre": 40, "max_per_img": 12} | test_cfg)
    pipeline = [
        {"type": "LoadImageFromFile"},
        *(steps or HEADS[kind][1]),
        {"type": "PackDetInputs"},
    ]
    config = Config({"model": model, "test_dataloader": {"dataset": {"pipeline": pipeline}}})
    detector = MODELS.build(config.model).eval()
    for name, parameter in detector.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    head = detector.bbox_head
    images = torch.randn(1, 3, 12, 12) * (60 if kind == "GridFCOSHead" else 1)
    with torch.no_grad():
        scores, *_ = detector(torch.nn.functional.interpolate(images, scale_factor=8))
    for name, parameter in head.named_parameters():
        if name.startswith(head.classifier_name):
            parameter.data = parameter * 2 / scores[0].std() - 3 * name.endswith("bias")
        elif name.startswith(("conv_reg", "rtm_reg")) and name.endswith("bias"):
            parameter.data += 3 if kind == "GridFCOSHead" else 0.7  # boxes that overlap
    meta = {"cfg": config.pretty_text, "dataset_meta": {"classes": list("abc")}}
    return Checkpoint(folder, {"meta": meta, "state_dict": detector.state_dict()})


@pytest.mark.parametrize("kind", HEADS)
def test_onnxruntime_alone_gives_the_boxes_of_predict(kind, tmp_path, photo, run_onnx):
    checkpoint = checkpoint_of(kind, tmp_path)
    assert write_onnx_boxes(checkpoint, tmp_path / "model.onnx") < 1e-4
    mean = checkpoint.config["model"]["data_preprocessor"]
    colour = np.round(mean["mean"][:: 1 if mean["bgr_to_rgb"] else -1]).astype(int)
    pictures = [*(photo(*shape) for shape in SHAPES), Image.new("RGB", (96, 96), tuple(colour))]
    predict, counts = JOB.predictor(checkpoint, "cpu"), []
    outputs = run_onnx(tmp_path / "model.onnx", pictures)
    for picture, (boxes, scores, labels) in zip(pictures, outputs, strict=True):
        expected = predict(picture)["detections"]
        assert scores == pytest.approx([each["score"] for each in expected], abs=1e-4)
        for each in expected:  # scores that all but tie may come in either order
            gaps = np.abs(np.array(boxes) - each["box"]).max(1)
            assert gaps[np.equal(labels, "abc".index(each["label"]))].min() < 0.1
        counts.append(len(expected))
    assert min(counts[:-1]) > 0 == counts[-1]


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [FIT],
        [{"type": "Resize", "scale": (70, 41)}],
        [{"type": "Resize", "scale_factor": 0.5, "keep_ratio": True}],
        [FIT, {"type": "Pad", "pad_to_square": True, "pad_val": 7}],
        [FIT, {"type": "Pad", "size_divisor": 20}],
        HEADS["GridRTMDetHead"][1],
    ],
)
def test_an_image_is_prepared_exactly_as_mmdet_prepares_it(steps):
    register_all_modules()
    pipeline = Compose([*steps, {"type": "PackDetInputs"}])
    settings = {"mean": [1, 50, 200], "std": [2, 30, 90], "pad_size_divisor": 8, "pad_value": 3}
    preprocessor = MODELS.build({"type": "DetDataPreprocessor", "bgr_to_rgb": True, **settings})
    random = np.random.default_rng(0)
    for shape in (192, 320), (96, 160), (5, 3), *random.integers(20, 400, (12, 2)):
        rgb = random.integers(256, size=(*shape, 3), dtype=np.uint8)
        packed = pipeline(with_image({}, rgb))
        expected = preprocessor({key: [value] for key, value in packed.items()})["inputs"]
        pixels, limits, _ = Prepare(pipeline.transforms, preprocessor)(torch.from_numpy(rgb))
        torch.testing.assert_close(pixels, expected, atol=0, rtol=0)
        assert tuple(limits.flip(0).tolist()) == packed["data_samples"].img_shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nms": {"type": "soft_nms", "iou_threshold": 0.5}}, "soft_nms"),
        ({"steps": [{"type": "CenterCrop", "crop_size": 64}]}, "step CenterCrop"),
    ],
)
def test_what_the_model_cannot_express_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write_onnx_boxes(checkpoint_of("GridRetinaHead", tmp_path, **options), tmp_path / "a.onnx")
