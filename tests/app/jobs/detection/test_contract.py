"""Each of mmdet's families trains, tests, exports and predicts, or is refused before it trains.

A sample runs by default, and all with ALL_FAMILIES=1.
"""

import os
from pathlib import Path

import pytest
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import config_text
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.io.shipped import find_config
from tests.app.jobs.detection.test_fine_tuning import write_voc  # noqa: F401

BRIEF = "--cfg-options", "train_cfg.max_epochs=1", "ema=None", "load_from=None"
SMALLER = {"num_layers": 2, "feedforward_channels": 16, "fc_out_channels": 16, "num": 16}
SMALLER |= {"num_queries": 20, "num_dn_queries": 4, "topk": 9, "max_per_img": 20}
SIDE = 128
FAMILIES = {
    "atss": "atss_r50_fpn_1x_coco",
    "autoassign": "autoassign_r50-caffe_fpn_1x_coco",
    "carafe": "faster-rcnn_r50_fpn-carafe_1x_coco",
    "cascade_rcnn": "cascade-rcnn_r50_fpn_1x_coco",
    "cascade_rpn": "cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco",
    "centernet": "centernet_r18_8xb16-crop512-140e_coco",
    "centripetalnet": "centripetalnet_hourglass104_16xb6-crop511-210e-mstest_coco",
    "conditional_detr": "conditional-detr_r50_8xb2-50e_coco",
    "cornernet": "cornernet_hourglass104_8xb6-210e-mstest_coco",
    "crowddet": "crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman",
    "dab_detr": "dab-detr_r50_8xb2-50e_coco",
    "dcn": "faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco",
    "dcnv2": "faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco",
    "ddod": "ddod_r50_fpn_1x_coco",
    "ddq": "ddq-detr-4scale_r50_8xb2-12e_coco",
    "deformable_detr": "deformable-detr_r50_16xb2-50e_coco",
    "detectors": "cascade-rcnn_r50-rfp_1x_coco",
    "detr": "detr_r18_8xb2-500e_coco",
    "dino": "dino-4scale_r50_8xb2-12e_coco",
    "double_heads": "dh-faster-rcnn_r50_fpn_1x_coco",
    "dyhead": "atss_r50_fpn_dyhead_1x_coco",
    "dynamic_rcnn": "dynamic-rcnn_r50_fpn_1x_coco",
    "efficientnet": "retinanet_effb3_fpn_8xb4-crop896-1x_coco",
    "empirical_attention": "faster-rcnn_r50-attn0010_fpn_1x_coco",
    "fast_rcnn": "fast-rcnn_r50_fpn_1x_coco",
    "faster_rcnn": "faster-rcnn_r50_fpn_1x_coco",
    "fcos": "fcos_r50-caffe_fpn_gn-head_1x_coco",
    "foveabox": "fovea_r50_fpn_4xb4-1x_coco",
    "fpg": "retinanet_r50_fpg_crop640_50e_coco",
    "free_anchor": "freeanchor_r50_fpn_1x_coco",
    "fsaf": "fsaf_r50_fpn_1x_coco",
    "gfl": "gfl_r50_fpn_1x_coco",
    "ghm": "retinanet_r50_fpn_ghm-1x_coco",
    "glip": "glip_atss_swin-t_a_fpn_dyhead_16xb2_ms-2x_funtune_coco",
    "gn+ws": "faster-rcnn_r50_fpn_gn-ws-all_1x_coco",
    "grid_rcnn": "grid-rcnn_r50_fpn_gn-head_1x_coco",
    "groie": "faste-rcnn_r50_fpn_groie_1x_coco",
    "grounding_dino": "grounding_dino_r50_scratch_8xb2_1x_coco",
    "guided_anchoring": "ga-retinanet_r50_fpn_1x_coco",
    "hrnet": "faster-rcnn_hrnetv2p-w18-1x_coco",
    "lad": "lad_r101-paa-r50_fpn_2xb8_coco_1x",
    "ld": "ld_r18-gflv1-r101_fpn_1x_coco",
    "libra_rcnn": "libra-faster-rcnn_r50_fpn_1x_coco",
    "mask_rcnn": "mask-rcnn_r50_fpn_1x_coco",
    "nas_fcos": "nas-fcos_r50-caffe_fpn_nashead-gn-head_4xb4-1x_coco",
    "nas_fpn": "retinanet_r50_nasfpn_crop640-50e_coco",
    "paa": "paa_r50_fpn_1x_coco",
    "pafpn": "faster-rcnn_r50_pafpn_1x_coco",
    "pisa": "retinanet-r50_fpn_pisa_1x_coco",
    "pvt": "retinanet_pvt-t_fpn_1x_coco",
    "regnet": "retinanet_regnetx-800MF_fpn_1x_coco",
    "reppoints": "reppoints-moment_r50_fpn_1x_coco",
    "res2net": "faster-rcnn_res2net-101_fpn_2x_coco",
    "resnest": "faster-rcnn_s50_fpn_syncbn-backbone+head_ms-range-1x_coco",
    "retinanet": "retinanet_r18_fpn_1x_coco",
    "rpn": "rpn_r50_fpn_1x_coco",
    "rtmdet": "rtmdet_tiny_8xb32-300e_coco",
    "sabl": "sabl-retinanet_r50_fpn_1x_coco",
    "soft_teacher": "soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco",
    "sparse_rcnn": "sparse-rcnn_r50_fpn_1x_coco",
    "ssd": "ssdlite_mobilenetv2-scratch_8xb24-600e_coco",
    "swin": "retinanet_swin-t-p4-w7_fpn_1x_coco",
    "tood": "tood_r50_fpn_1x_coco",
    "tridentnet": "tridentnet_r50-caffe_1x_coco",
    "vfnet": "vfnet_r50_fpn_1x_coco",
    "yolo": "yolov3_mobilenetv2_8xb24-320-300e_coco",
    "yolof": "yolof_r50-c5_8xb8-1x_coco",
    "yolox": "yolox_tiny_8xb8-300e_coco",
}
REFUSED = {
    "carafe": "needs compiled mmcv",
    "crowddet": "CrowdDet takes one class",
    "fast_rcnn": "FastRCNN",
    "glip": "GLIP",
    "grounding_dino": "GroundingDINO",
    "guided_anchoring": "needs compiled mmcv",
    "lad": "LAD",
    "ld": "KnowledgeDistillationSingleStageDetector",
    "mask_rcnn": "trains on masks",
    "rpn": "RPN",
    "soft_teacher": "SoftTeacher",
}
SAMPLE = {"faster_rcnn", "dino", "centernet", "ssd", "tood", "guided_anchoring", "ld"}


def shrunk(name):
    """Write one of mmdet's configs with a narrow backbone, few layers and small images."""
    config = Config.fromfile(find_config(f"mmdet::{name}")).to_dict()
    model = config["model"]
    backbone, neck = model.get("backbone", {}), model.get("neck")
    for node in nested_dicts(model):
        node.update({key: SMALLER[key] for key in SMALLER if isinstance(node.get(key), int)})
        node.pop("pretrained", None)
        if node.get("conv_cfg") == {"type": "ConvAWS"}:  # which overflows on random weights
            node["conv_cfg"] = None
        if isinstance(node.get("std"), list):  # Caffe's 1 overflows on random weights
            node["std"] = [57] * 3
        node.update({"init_cfg": None} if "checkpoint" in str(node.get("init_cfg")) else {})
    if backbone.get("type") == "ResNet" and neck and backbone["norm_cfg"]["type"] == "BN":
        needs_depth = backbone.keys() & {"dcn", "plugins"}
        narrower = 8 * (4 if backbone["depth"] > 34 and not needs_depth else 1)
        backbone.update(depth=50 if needs_depth else 18, base_channels=8, stem_channels=8)
        first = neck[0] if isinstance(neck, list) else neck
        widths = first["in_channels"]
        is_one = isinstance(widths, int)
        first["in_channels"] = widths // narrower if is_one else [w // narrower for w in widths]
    if backbone.get("type") == "TridentResNet":  # mmdet gives its kernels no starting values
        backbone["init_cfg"] = {"type": "Normal", "layer": ["Conv2d", "TridentConv"], "std": 0.01}
    if backbone.get("type") == "HourglassNet":
        backbone.update(stage_channels=[16] * 6, stage_blocks=[1] * 6, feat_channel=16)
        model["bbox_head"]["in_channels"] = 16
    size = SIDE, SIDE
    for step in nested_dicts(
        [config["train_dataloader"], config["test_dataloader"], model.get("data_preprocessor")]
    ):
        for key in step.keys() & {"scale", "size"}:
            step[key] = [size, size] if isinstance(step[key], list) else size
        step.update({"scales": [size]} if "scales" in step else {})
        step.update({"crop_size": size} if step.get("crop_size") else {})
    Path("small.py").write_text(config_text(config))
    return "small.py"


@pytest.mark.parametrize("family", FAMILIES if os.getenv("ALL_FAMILIES") else sorted(SAMPLE))
def test_a_family_works_with_members_or_is_refused_by_name(cli, write_voc, family):  # noqa: F811
    data = "--data", write_voc(Path("data"))
    config = shrunk(f"{family}/{FAMILIES[family]}")
    # With the statistics of three images, an untrained YOLOX gives boxes of infinite size.
    ema = "ema.measure=False" if family == "yolox" else "ema=True"
    train = "train", config, *data, "--work-dir", "run", *BRIEF, ema, "model.members=4"
    if family in REFUSED:
        assert REFUSED[family] in cli.error(*train)
        assert not [*Path().rglob("*.pth")]
        return
    trained = cli.json(*train)
    assert trained["flops"] > trained["parameters"] > 0
    tested = cli.json("test", "run/final.pth", "run/final.pth", *data)
    assert tested["coco/bbox_mAP"] == trained["coco/bbox_mAP"]
    cli("export", "run/final.pth", "export")
    found = [
        cli.lines("predict", model, "data/test/3.jpg") for model in ("run/final.pth", "export")
    ]
    assert found[0] == found[1]
