"""Detection, as the engine sees it."""

import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from mmdet.models import SingleStageDetector
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.deploy.export import largest_difference
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.jobs.detection.coco_files import follow_coco_files
from ensemble_plugins.app.jobs.detection.config import (
    fill_normalisation,
    fill_sizes,
    set_backbone,
    skip_backbone_download,
    stored_normalisation,
    use_all_data,
)
from ensemble_plugins.app.jobs.detection.data_checks import check_mmdet_data
from ensemble_plugins.app.jobs.detection.demo import write_demo_data
from ensemble_plugins.app.jobs.detection.export import acf as acf
from ensemble_plugins.app.jobs.detection.export import stock
from ensemble_plugins.app.jobs.detection.export.folder import WEIGHTS, write_export
from ensemble_plugins.app.jobs.detection.export.whole_pass import WithImageShapes
from ensemble_plugins.app.jobs.detection.families import RehearsalHook, check_family
from ensemble_plugins.app.jobs.detection.fine_tuning import fine_tuned, stored_pipelines
from ensemble_plugins.app.jobs.detection.from_data import fill_from_data
from ensemble_plugins.app.jobs.detection.fusion import combine
from ensemble_plugins.app.jobs.detection.teachers import set_teachers, set_unlabelled, trace_views
from ensemble_plugins.app.jobs.detection.tiles import fill_tiles
from ensemble_plugins.detection.host import are_compiled
from ensemble_plugins.detection.teaching import TRAINING_ONLY, detector_teacher, student_of
from ensemble_plugins.io.boxes.folders import read_box_folder
from ensemble_plugins.io.plots import new_plot
from ensemble_plugins.teachers.teacher import Teacher

_RESIZING = {"scale", "scale_factor", "scales", "crop_size"}


class DetectionJob(Job):
    metric = "coco/bbox_mAP"
    new_layers = ("neck.", "bbox_head.", "rpn_head.", "roi_head.", *TRAINING_ONLY)

    write_demo_data = staticmethod(write_demo_data)
    set_model = staticmethod(set_backbone)
    load_model = staticmethod(stock.trained_detector)
    combine = staticmethod(combine)

    def teach(self, student: Any, teachers: Sequence[Any], **settings: Any) -> None:
        raise ValueError(
            "detectors merge by averaging, not by distillation: use the method 'average'"
        )

    def adapt(self, config: Config, data: Path | None, options: Collection[str]) -> Config:
        check_family(config.get("model") or {})
        return config if data is None else fine_tuned(config, data, options)

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        if config.get("max_seconds") and str(config.model.type).endswith("ACFDetector"):
            raise ValueError("--time cannot forecast this model: set train_cfg.max_epochs instead")
        # The checkpoint carries the config, and mmdet's tools import what it names.
        config.setdefault("custom_imports", {"imports": ["ensemble_plugins.detection"]})
        config.setdefault("visualizer", stock.VISUALIZER)  # DetInferencer fails without one
        guard = {"type": "CompiledOpsHook"}
        if are_compiled() and guard not in (hooks := config.get("custom_hooks") or []):
            config.custom_hooks = [*hooks, guard]
        if config.get("all_data") and not trained:
            use_all_data(config)
        register_all_modules(init_default_scope=False)
        set_teachers(config, trained)
        with stock.in_mmdet():
            follow_coco_files(config, trained)
            check_mmdet_data(config, training=not trained)
            fill_sizes(config, trained)
            check_family(config.model)
            fill_tiles(config, trained)
            fill_from_data(config, trained)
            fill_normalisation(config, trained)
            if not trained:
                trace_views(config)
                set_unlabelled(config)
                skip_backbone_download(config)
        # A test does not use the grid's settings, but they shape weights that must load.
        head = config.model.get("bbox_head") or {}
        stored = student_of(trained.config.get("model", {})).get("bbox_head", {}) if trained else {}
        if "grid" in head and "grid" in stored:
            head["grid"] = stored["grid"]

    def student_config(self, config: Config, member: Checkpoint) -> Config:
        """A merged detector has tiles if its members had, whatever the new data would suggest."""
        config = super().student_config(config, member)
        if "tiles" in config.model:
            train, test = stored_pipelines(member.config, member)
            config.train_dataloader.dataset.pipeline = train
            config.test_dataloader.dataset.pipeline = test
        config.tiles = False
        return config

    def rehearse(self, runner: Runner) -> None:
        if not str(runner.cfg.model.type).endswith("ACFDetector"):  # slow until it is trained
            runner.register_hook(RehearsalHook())

    def as_teacher(self, source: Checkpoint | Path) -> Teacher:
        checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.read(source / WEIGHTS)
        return detector_teacher(stock.stock_detector(checkpoint), str(checkpoint.path))

    def given_parts(self, config: Config) -> set[str]:
        dataset = config.test_dataloader.dataset
        if str(dataset.get("type")).endswith("CocoFolderDataset"):
            return set(read_box_folder(Path(dataset.data_root), dataset.get("format")).parts)
        return {"train", "test"} if "split" in dataset else {"train", "val", "test"}

    def preprocessing(self, checkpoint: Checkpoint) -> dict[str, Any]:
        steps = nested_dicts(checkpoint.config.get("test_dataloader"))
        resizing = [step for step in steps if "pipeline" not in step and step.keys() & _RESIZING]
        as_lists = json.loads(json.dumps(stored_normalisation(checkpoint) | {"resizing": resizing}))
        return as_lists | {"levels": checkpoint.levels}

    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        """The network takes normalised images or tiles, and returns the head's maps, before NMS."""
        if acf.is_face_detector(checkpoint):
            return acf.deployed(checkpoint)
        steps = stock.stock_config(checkpoint)["test_dataloader"]["dataset"]["pipeline"]
        scale = next((step["scale"] for step in steps if step.get("scale")), (640, 640))
        if tiles := student_of(checkpoint.config["model"]).get("tiles"):
            scale = tiles["size"], tiles["size"]
        width, height = (-(-side // 32) * 32 for side in scale)
        detector = stock.stock_detector(checkpoint)
        is_dense = isinstance(detector, SingleStageDetector)
        return detector if is_dense else WithImageShapes(detector), torch.randn(2, 3, height, width)

    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        if acf.is_face_detector(checkpoint):
            return acf.export(checkpoint, folder)
        config, weights = stock.stock_config(checkpoint), stock.stock_weights(checkpoint)
        written = write_export(folder, config, checkpoint.classes, weights)
        exported: Any
        exported, images = self.deployed(written)
        exported, trained = (
            getattr(exported, "detector", exported),
            stock.trained_detector(checkpoint),
        )
        features = [detector.extract_feat(images[:1]) for detector in (trained, exported)]
        if isinstance(trained, SingleStageDetector):  # any other is compared on a photo
            features = [trained.bbox_head(features[0]), exported.bbox_head(features[1])]
        return largest_difference(*features)

    def predictor(
        self, source: Checkpoint | Path, device: str
    ) -> Callable[[Image.Image], dict[str, Any]]:
        """Return a function from an upright RGB image to its detections."""
        checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.read(source / WEIGHTS)
        detector, steps = stock.stock_detector(checkpoint).to(device), stock.image_steps(checkpoint)
        classes = checkpoint.classes

        def detect(image: Image.Image) -> dict[str, Any]:
            found = stock.detect(detector, steps, np.asarray(image))
            rows = zip(
                found.labels.tolist(), found.scores.tolist(), found.bboxes.tolist(), strict=True
            )
            detections = [
                {"label": classes[i], "score": score, "box": box} for i, score, box in rows
            ]
            for detection, ellipse in zip(detections, found.get("ellipses", ()), strict=False):
                detection["ellipse"] = ellipse.tolist()
            return {"detections": detections}

        return detect

    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        figures = {}
        if all("fppi" in arm for arm in details.values()):
            figures["ROC"], axes = new_plot("false positives an image", "true-positive rate")
            for name, roc in details.items():
                axes.step(
                    [*roc["fppi"], 1], [*roc["tpr"], roc["tpr"][-1]], where="post", label=name
                )
            axes.axvline(0.1, color="grey", linewidth=0.5)
            axes.legend()
        if all("covered" in arm for arm in details.values()):
            figures["Occlusion"], axes = new_plot("share of each object covered", "recall")
            for name, arm in details.items():
                axes.plot(*zip(*sorted(arm["covered"]), strict=True), marker="o", label=name)
            axes.legend()
        return figures
