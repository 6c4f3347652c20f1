"""Fine-tuning one of mmdet's own configs, or a checkpoint that holds one, on a user's boxes."""

import copy
import json
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import DELETE, loader_nodes, nested_dicts
from ensemble_plugins.app.jobs.detection.export import stock
from ensemble_plugins.app.jobs.detection.from_data import final_limits
from ensemble_plugins.app.jobs.detection.tiles import drop_tiles
from ensemble_plugins.detection.heads import STOCK_HEADS
from ensemble_plugins.detection.teaching import kind_of, student_of
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.rows import read_text
from ensemble_plugins.io.shipped import mmdet_folder

TEACHER = "vit_small_patch14_dinov2.lvd142m"
# The other keys describe the data and the schedule that the detector was first trained with.
_KEPT = (
    *("amp", "baseline", "ceiling", "custom_imports", "ema", "env_cfg", "find_unused_parameters"),
    *("from_data", "load_from", "merge", "randomness", "rivals", "teachers", "tune", "unlabelled"),
    *("tiles", "validate", "visualizer"),
)
_SCHEDULED_HOOKS = ("EMAHook", "PipelineSwitchHook", "SyncNormHook", "YOLOXModeSwitchHook")
_LAYOUT_HOOK = "ChannelsLastHook"  # the only hook that a checkpoint may name
_MIXING = ("Mosaic", "MixUp")
_DATA_KEYS = ("ann_file", "data_prefix", "metainfo")
_LARGEST_BATCH = 8
_DENSE_RATE = 4  # times the backbone's. It is measured for neither a second stage nor a transformer
# Other detectors have losses or matchers that autocast refuses, or that need float32.
_MIXED_PRECISION = (
    *("ATSS", "CascadeRCNN", "FasterRCNN", "FCOS", "GFL", "RetinaNet", "RTMDet"),
    *("SingleStageDetector", "YOLOX"),
)
_SCHEDULE = {
    "train_cfg": {"type": "EpochBasedTrainLoop", "max_epochs": None},
    "optim_wrapper": {
        "type": "OptimWrapper",
        "optimizer": {"type": "AdamW", "lr": 2.5e-4, "weight_decay": 0.05},
        "clip_grad": {"max_norm": 10},
    },
    "param_scheduler": [
        {"type": "LinearLR", "start_factor": 0.02, "by_epoch": False, "end": 50},
        {"type": "CosineAnnealingLR", "convert_to_iter_based": True, "by_epoch": True},
    ],
    "ema": True,
}


def _reads(config: Config, data: Path) -> bool:
    """Whether the config's data sets can read ``data`` as it stands, with the right classes."""
    datasets = [node for node in loader_nodes(config) if node.get("ann_file")]
    if not all((data / node["ann_file"]).exists() for node in datasets):
        return False
    first = next(iter(datasets), {})
    if kind_of(first) != "CocoDataset" or first.get("metainfo"):
        return True
    categories = json.loads(read_text(data / first["ann_file"])).get("categories", ())
    return any(node.get("num_classes") == len(categories) for node in nested_dicts(config.model))


def _steps(loader: Any) -> list[dict[str, Any]]:
    """Return a loader's whole pipeline, which wrappers such as YOLOX's continue."""
    dataset, steps = (loader or {}).get("dataset"), list[dict[str, Any]]()
    while dataset:
        steps = [*dataset.get("pipeline", ()), *steps]
        dataset = dataset.get("dataset") or next(iter(dataset.get("datasets", ())), None)
    return [step for step in steps if kind_of(step) != "AddUnlabelled"]


def _pipelines(config: dict[str, Any], source: str) -> tuple[list[Any], list[Any]]:
    """Return the training pipeline of the last epochs, which mixes no images, and the test's."""
    hooks = {kind_of(hook): hook for hook in config.get("custom_hooks") or ()}
    train = hooks.get("PipelineSwitchHook", {}).get("switch_pipeline")
    skipped = (*_MIXING, *["RandomAffine"] * ("YOLOXModeSwitchHook" in hooks))
    train = [
        s for s in train or _steps(config.get("train_dataloader")) if kind_of(s) not in skipped
    ]
    test = [s for s in _steps(config.get("test_dataloader")) if kind_of(s) != "LoadAnnotations"]
    if not test:
        raise ValueError(f"{source} has no test pipeline: give a config with a test_dataloader")
    if any(step.get("with_mask") or step.get("with_seg") for step in train):
        raise ValueError(f"{source} trains on masks, and --data has boxes: choose a box detector")
    flip, pack = {"type": "RandomFlip", "prob": 0.5}, {"type": "PackDetInputs"}
    train = train or [test[0], {"type": "LoadAnnotations"}, *test[1:-1], flip, pack]  # an export
    keys = test[-1].get("meta_keys", stock.META_KEYS)
    return train, [*test[:-1], {**pack, "meta_keys": (*dict.fromkeys([*keys, "instances"]),)}]


def _loader(split: str, pipeline: list[Any]) -> dict[str, Any]:
    dataset = {"type": "CocoFolderDataset", "data_root": None, "split": split}
    return {
        "sampler": {"type": "DefaultSampler", "shuffle": split != "test"},
        "dataset": {**dataset, "test_mode": split == "test", "pipeline": copy.deepcopy(pipeline)},
    }


def stored_pipelines(stored: dict[str, Any], checkpoint: Checkpoint) -> tuple[list[Any], list[Any]]:
    """Return the pipelines of a checkpoint's config, with nothing that would import or open."""
    train, test = _pipelines(copy.deepcopy(stored), str(checkpoint.path))
    stock.check_types([train, test], checkpoint)
    for node in nested_dicts([train, test]):
        node.pop("backend_args", None)
        node.pop("file_client_args", None)
    return train, test


def _stored(path: str) -> dict[str, Any]:
    """Return what fine-tuning takes from a checkpoint's config. It imports and opens nothing."""
    checkpoint = Checkpoint.read(path)
    model, stored = stock.model_config(checkpoint), copy.deepcopy(checkpoint.config)
    drop_tiles(model, stored)
    train, test = stored_pipelines(stored, checkpoint)
    batch = checkpoint.config.get("train_dataloader", {}).get("batch_size", _LARGEST_BATCH)
    groups = checkpoint.config.get("optim_wrapper", {}).get("paramwise_cfg")
    hooks = map(kind_of, stored.get("custom_hooks") or ())
    return {
        "model": model,
        "custom_hooks": [{"type": _LAYOUT_HOOK}] if _LAYOUT_HOOK in hooks else [],
        "train_dataloader": {"batch_size": batch, "dataset": {"pipeline": train}},
        "test_dataloader": {"dataset": {"pipeline": test}},
        "optim_wrapper": {"paramwise_cfg": groups or {"bypass_duplicate": True}},
        "load_from": path,
    }


def published_weights(config: Path) -> str | None:
    """Return the address that mmdet's model zoo gives for the weights of one of its configs."""
    if not (listing := config.with_name("metafile.yml")).is_file():
        return None
    content = yaml.safe_load(read_text(listing)) or []
    models = content.get("Models", ()) if isinstance(content, dict) else content
    own = (model for model in models if Path(model.get("Config", "")).name == config.name)
    return next((model.get("Weights") for model in own), None)


def _check_start(given: dict[str, Any], source: Path) -> None:
    """Speak up where a config has no detector's weights to fine-tune."""
    backbone = student_of(given["model"]).get("backbone") or {}
    starts = nested_dicts(backbone.get("init_cfg"))
    if backbone.get("pretrained") or any(kind_of(start) == "Pretrained" for start in starts):
        return say(f"{source.name} has no published weights, so only its backbone is pretrained")
    advice = "pass --cfg-options load_from=FILE, or load_from=None to start from random weights"
    if source.is_relative_to(mmdet_folder("configs")):
        raise ValueError(f"mmdet has published no weights for {source.name}: {advice}")
    warnings.warn(f"{source.name} names no weights to start from: {advice}", stacklevel=1)


def _set_rates(wrapper: dict[str, Any], given: dict[str, Any]) -> None:
    """Keep the config's groups of weights, and raise the rate of a dense neck and head."""
    groups, model = given.get("optim_wrapper", {}).get("paramwise_cfg"), student_of(given["model"])
    if "bbox_head" in model and "decoder" not in model:
        wrapper["optimizer"]["lr"] *= _DENSE_RATE
        groups = {"bypass_duplicate": True, **(groups or {})}  # levels may share their weights
        slower = {"backbone": {"lr_mult": 1 / _DENSE_RATE}}
        groups["custom_keys"] = slower | groups.get("custom_keys", {})
    wrapper["paramwise_cfg"] = groups


def _fine_tuning(given: dict[str, Any], source: str) -> Config:
    train, test = _pipelines(given, source)
    model = given["model"]
    for node in nested_dicts(model):
        if "num_classes" in node:
            node["num_classes"] = None
    if "nms" in (limits := final_limits(student_of(model))):
        limits.update(dict.fromkeys(limits.keys() & {"max_per_img", "nms_pre"}))
    batch = min(given["train_dataloader"].get("batch_size", 1), _LARGEST_BATCH)
    settings: dict[str, Any] = copy.deepcopy(_SCHEDULE) | {
        "job": "detection",
        "default_scope": "mmdet",
        "data_root": None,
        "tiles": True,
        "model": model,
        "train_dataloader": _loader("trainval", train) | {"batch_size": batch},
        "test_dataloader": _loader("test", test),
        "test_evaluator": {"type": "CocoFolderMetric"},
        "test_cfg": {"type": "TestLoop"},
        "custom_hooks": [
            hook
            for hook in given.get("custom_hooks") or ()
            if kind_of(hook) not in _SCHEDULED_HOOKS
        ],
    }
    if kind_of(student_of(model).get("backbone") or {}) == "ResNeSt":
        settings["train_dataloader"]["drop_last"] = True  # its attention cannot normalise one image
    if kind_of(student_of(model)) in _MIXED_PRECISION:
        settings["amp"] = "auto"
    _set_rates(settings["optim_wrapper"], given)
    return Config(settings | {key: given[key] for key in _KEPT if key in given})


def fine_tuned(config: Config, data: Path, options: Collection[str]) -> Config:
    """Return the config that trains on ``data``, which is ``config`` itself if that can read it."""
    if "model" not in config:
        source, given = config.load_from, _stored(config.load_from)
    elif any(word in key for key in options for word in _DATA_KEYS) or _reads(config, data):
        return config
    else:
        source, given = config.filename, config.to_dict()
        given["load_from"] = given.get("load_from") or published_weights(Path(source))
        if not given["load_from"] and "load_from" not in options:
            _check_start(given, Path(source))
    say(f"{Path(source).name}: the data, classes and schedule are set for fine-tuning on {data}")
    return _fine_tuning(given, source)


def set_baseline(config: Config) -> None:
    """Make the baseline the stock detector, and give a config that is stock a teacher to judge."""
    head = config.model.get("bbox_head")
    stock_head = isinstance(head, dict) and STOCK_HEADS.get(kind_of(head))
    own = config.get("baseline") or {}
    if stock_head and not own:
        own = {"model": {"bbox_head": {"type": stock_head, "grid": DELETE}}}
    if config.model.get("members"):
        own = {**own, "model": {"members": DELETE, **own.get("model", {})}}
    if not (own or config.get("merge") or config.get("teachers", config.model.get("teachers"))):
        config.teachers = [TEACHER]
    is_taught = config.get("teachers", config.model.get("teachers"))
    config.baseline = {**own, "teachers": None, "unlabelled": None} if is_taught else own
