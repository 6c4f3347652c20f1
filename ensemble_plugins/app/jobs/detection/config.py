"""The settings of a config that the data, the backbone or a checkpoint decides."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS, MODELS
from mmdet.utils import register_all_modules
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.load_from import read_start
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.jobs.detection.export.stock import in_mmdet
from ensemble_plugins.detection.teaching import is_taught, student_of, taught

_IMAGENET_MEAN, _IMAGENET_STD = (103.53, 116.28, 123.675), (57.12, 57.375, 58.395)  # sorted
_NORMALISATION = {"mean": None, "std": None, "bgr_to_rgb": False, "rgb_to_bgr": False}
_FILE_KEYS = ("ann_file", "data_root", "data_prefix")


def fill_sizes(config: Config, trained: Checkpoint | None) -> None:
    """Set ``num_classes``, and the ``in_channels`` of the neck after a ``TimmBackbone``."""
    heads = [node for node in nested_dicts(config.model) if node.get("num_classes", 0) is None]
    if heads:
        dataset = config.test_dataloader.dataset if trained else config.train_dataloader.dataset
        classes = list(DATASETS.build({**dataset, "pipeline": []}).metainfo["classes"])
        if trained and classes != trained.classes:
            raise ValueError(
                f"{trained.path} was trained on the classes {trained.classes}, and the data has "
                f"{classes}: list the same categories, in the same order"
            )
        for head in heads:
            head["num_classes"] = len(classes)
    neck = config.model.get("neck")
    if isinstance(neck, dict) and neck.get("in_channels", 0) is None:
        neck["in_channels"] = MODELS.build(config.model.backbone).model.feature_info.channels()


def _strides(backbone: dict[str, Any]) -> list[int]:
    register_all_modules(init_default_scope=False)
    with in_mmdet(), torch.no_grad():
        network = MODELS.build(backbone)
        network.eval()
        return [round(320 / each.shape[3]) for each in network(torch.zeros(1, 3, 320, 320))]


def set_backbone(config: Config, name: str) -> None:
    """Put a pretrained timm model in the place of the backbone, with maps of the same strides."""
    import timm

    if not timm.is_model(name):
        raise ValueError(f"unknown timm model {name!r}: see timm.list_models(pretrained=True)")
    if is_taught(config.model):
        config.model = taught(config.model, config.model.get("teachers"))
    model = config.model
    if "backbone" not in model or "in_channels" not in (neck := model.get("neck") or {}):
        raise ValueError("--model needs a detector with a backbone and one neck: leave it out")
    if not str(model.backbone.type).endswith("TimmBackbone"):
        if config.get("load_from"):
            raise ValueError(
                f"--model would replace the backbone that {config.load_from} trained: "
                "leave it out, or pass --cfg-options load_from=None"
            )
        strides = _strides(model.backbone)
        last = -1 - (strides[-1] < 32)
        model.backbone = {"type": "TimmBackbone", "pretrained": True, "frozen_stride": 4}
        model.backbone.update(
            strides=strides, out_indices=[*range(last + 1 - len(strides), last + 1)]
        )
    model.backbone.model_name, neck["in_channels"] = name, None
    with torch.device("meta"):
        if hasattr(timm.create_model(name), "dynamic_img_size"):  # a vision transformer
            any_size = {"dynamic_img_size": True, "dynamic_img_pad": True}
            model.backbone.model_kwargs = any_size | (model.backbone.get("model_kwargs") or {})


def skip_backbone_download(config: Config) -> None:
    """Drop the backbone's own starting weights where ``load_from`` replaces them."""
    backbone, source = config.model.get("backbone") or {}, config.get("load_from")
    start = backbone.get("init_cfg")
    is_download = source and isinstance(start, dict) and "://" in str(start.get("checkpoint"))
    if is_download and any(key.startswith("backbone.") for key in read_start(source)):
        backbone["init_cfg"] = None


def _is_inherited(preprocessor: dict[str, Any]) -> bool:
    """Whether it normalises as mmdet's configs do: by ImageNet, in torchvision's or Caffe's way."""
    if preprocessor.get("mean") is None:
        return True
    mean, std = (sorted(preprocessor[key]) for key in ("mean", "std"))
    usual_std = np.allclose(std, _IMAGENET_STD, atol=0.01) or np.allclose(std, 1)
    return np.allclose(mean, _IMAGENET_MEAN, atol=1) and usual_std


def stored_normalisation(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = student_of(checkpoint.config.get("model", {})).get("data_preprocessor")
    return {key: stored.get(key, unset) for key, unset in _NORMALISATION.items()} if stored else {}


def fill_normalisation(config: Config, trained: Checkpoint | None) -> None:
    """Normalise images as the weights expect: those of ``trained``, or of a ``TimmBackbone``."""
    preprocessor, backbone = config.model.get("data_preprocessor"), config.model.get("backbone")
    if not preprocessor:
        return
    wanted = stored_normalisation(trained) if trained else {}
    is_timm = backbone and str(backbone.get("type")).endswith("TimmBackbone")
    if is_timm and not wanted and _is_inherited(preprocessor):
        if (start := Path(config.get("load_from") or "")).is_file():
            wanted = stored_normalisation(Checkpoint.read(start))
        wanted = wanted or MODELS.build(backbone).normalisation
    for key, value in wanted.items():
        if preprocessor.get(key, _NORMALISATION[key]) != value:
            preprocessor[key] = value


def use_all_data(config: Config) -> None:
    """Make the training loader read the validation and test images too."""
    if ours := [node for node in nested_dicts(config.train_dataloader) if "split" in node]:
        for dataset in ours:
            dataset["split"] = "all"
        return
    training, held_out = (
        [node for node in nested_dicts(loaders) if node.get("ann_file")]
        for loaders in (
            config.train_dataloader,
            [config.get("val_dataloader"), config.get("test_dataloader")],
        )
    )
    if not training:
        raise ValueError(
            "all_data needs data sets that have a split or an ann_file: leave it out, and "
            "list all your data under train_dataloader"
        )

    def file_of(dataset: dict[str, Any]) -> Path:
        return Path(dataset.get("data_root") or "", dataset["ann_file"]).resolve()

    first, read = training[0], set(map(file_of, training))
    settings = {key: value for key, value in first.items() if key not in _FILE_KEYS}
    more = [
        {**settings, **{key: dataset[key] for key in _FILE_KEYS if key in dataset}}
        for file, dataset in {file_of(dataset): dataset for dataset in held_out}.items()
        if file not in read
    ]
    if more:
        datasets = copy.deepcopy([dict(first), *more])
        first.clear()
        first.update(type="ConcatDataset", datasets=datasets)
