"""Classification, as the engine sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from mmengine import Config
from PIL import Image
from timm.data import create_transform
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.images import write_digits
from ensemble_plugins.app.engine.data.listing import parts_of
from ensemble_plugins.app.engine.deploy.export import largest_difference, write_program
from ensemble_plugins.app.engine.deploy.predictions import Predictor
from ensemble_plugins.app.engine.job import Loader
from ensemble_plugins.app.engine.timm_job import TimmJob
from ensemble_plugins.app.jobs.classification import dataset, metric, quick_scores, rewriting  # noqa: F401 - two only register
from ensemble_plugins.app.jobs.classification.checkpoints import (
    Trained,
    load_exported,
    load_model,
    load_trained,
)
from ensemble_plugins.app.jobs.classification.class_order import with_checked_classes
from ensemble_plugins.app.jobs.classification.config import configure
from ensemble_plugins.app.jobs.classification.foreign_checkpoints import (
    from_own_model,
    import_checkpoint,
)
from ensemble_plugins.app.jobs.classification.pictures import findings, pictures
from ensemble_plugins.app.jobs.classification.probe_hook import LinearProbeHook
from ensemble_plugins.classification import extract_branch, fold
from ensemble_plugins.classification.ensemble import LogitDistillation, is_ensemble
from ensemble_plugins.classification.host import CIFAR_MODELS
from ensemble_plugins.io.labels.samples import class_names
from ensemble_plugins.teachers.teacher import Teacher

_DEMO_TRAINING_IMAGES = 300
_MODES = {1: "L", 3: "RGB"}


def _thresholds(trained: Trained) -> dict[str, Any]:
    return {"thresholds": trained.thresholds} if trained.thresholds else {}


class ClassificationJob(TimmJob):
    metric, is_pretrained = "accuracy", False
    config_keys = TimmJob.config_keys | {"calibrate", "linear_probe"}

    load_model = staticmethod(load_model)
    from_own_model = staticmethod(from_own_model)
    calibrate = staticmethod(rewriting.calibrated)
    frozen_score = staticmethod(quick_scores.frozen_score)
    scorer_of_outputs = staticmethod(quick_scores.scorer_of_outputs)
    branches = rewriting.TreeNets()
    pictures, findings = staticmethod(pictures), staticmethod(findings)

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        super().configure(config, trained)
        configure(config, trained)
        hook, hooks = {"type": LinearProbeHook.__name__}, config.get("custom_hooks") or []
        if config.get("linear_probe") and hook not in hooks:
            config.custom_hooks = [*hooks, hook]

    def loader_for(self, checkpoint: Checkpoint, loader: Loader) -> Loader:
        loader = super().loader_for(checkpoint, loader)
        loader["dataset"]["classes"] = checkpoint.classes
        loader["dataset"] |= {"multi_label": True} if checkpoint.multi_label else {}
        return loader

    def import_checkpoint(
        self, checkpoint: Checkpoint, config: Config | None, data: dict[str, Any] | None
    ) -> Checkpoint:
        samples = parts_of(data)["train"] if data and not checkpoint.multi_label else []
        if samples and samples[0].labels is not None:
            raise ValueError(
                f"the images have several labels each: if {checkpoint.path} gives several, "
                "pass --multi-label"
            )
        imported = import_checkpoint(checkpoint, config, class_names(samples))
        return with_checked_classes(imported, checkpoint, samples)

    def add_projections(self, config: Config, widths: list[int], weight: float | None) -> None:
        ensemble = config.model.get("ensemble") or {"members": 1, "diversity": "none"}
        config.model.ensemble = {**ensemble, "teacher_widths": widths}
        if weight is not None:
            config.model.ensemble.teacher_weight = weight

    def as_results(self, vectors: Tensor, logits: Tensor, labels: Tensor) -> list[Any]:
        return [{"row": (row, row[None], label)} for row, label in zip(logits, labels, strict=True)]

    def as_teacher(self, source: Checkpoint | Path) -> Teacher:
        trained = load_exported(source) if isinstance(source, Path) else load_trained(source)
        network, images = trained.network, trained.data_config
        network = extract_branch(network) if is_ensemble(network) else network
        return Teacher(network, images, tuple(images["input_size"][1:]), classes=trained.classes)

    def combine(self, outputs: Sequence[list[Any]]) -> list[Any]:
        combined = []
        for samples in zip(*outputs, strict=True):
            members = torch.stack([sample["row"][0] for sample in samples])
            combined.append({"row": (members.mean(0), members, samples[0]["row"][2])})
        return combined

    def teach(self, student: Any, teachers: Sequence[Any], **settings: Any) -> None:
        networks, sizes = [t.network for t in teachers], [t.image_size for t in teachers]
        student.distillation = LogitDistillation(
            student.network, networks, sizes=sizes, multi_label=student.multi_label, **settings
        )

    def write_demo_data(self, folder: Path) -> None:
        def place(number: int, digit: int) -> Path:
            return folder / ("train" if number < _DEMO_TRAINING_IMAGES else "test") / str(digit)

        write_digits(place)

    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        trained = load_trained(checkpoint)
        network = trained.network
        if is_ensemble(network) and not network.ensemble.settings.why_not_foldable:
            network = fold(network)
        return network, torch.randn(2, *trained.data_config["input_size"])

    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        trained = load_trained(checkpoint)
        stock: Any = fold(trained.network) if is_ensemble(trained.network) else trained.network
        stock.to(memory_format=torch.contiguous_format)  # safetensors takes no other layout
        labels = {"label_names": trained.classes, **_thresholds(trained)}
        save_config_for_hf(stock, folder / "config.json", labels, data_config=trained.data_config)
        # safetensors' own writer hides why a write failed.
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(stock.state_dict()))
        loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()  # as a user does
        images = torch.randn(2, *trained.data_config["input_size"])
        difference = largest_difference(trained.network(images), loaded(images))
        if stock.pretrained_cfg["architecture"] in CIFAR_MODELS:  # timm lacks them
            difference = max(write_program(stock, images, folder), difference)
        return difference

    def onnx_description(self, checkpoint: Checkpoint) -> tuple[list[str], dict[str, Any]]:
        trained = load_trained(checkpoint)
        return ["logits"], {
            "classes": trained.classes,
            "preprocessing": trained.data_config,
            **_thresholds(trained),
        }

    def predictor(
        self, source: Checkpoint | Path, device: str, network: nn.Module | None = None
    ) -> Predictor:
        trained = load_exported(source) if isinstance(source, Path) else load_trained(source)
        channels = trained.data_config["input_size"][0]
        if channels not in _MODES:
            raise NotImplementedError(
                f"the network takes {channels} channels, and a photo has 1 or 3"
            )
        run, transform = (
            network or trained.network.to(device),
            create_transform(**trained.data_config),
        )

        @torch.no_grad()
        def predict(image: Image.Image) -> dict[str, Any]:
            logits = run(transform(image.convert(_MODES[channels]))[None].to(device))
            if trained.thresholds:
                scores = dict(
                    zip(trained.classes, logits[0].double().sigmoid().tolist(), strict=True)
                )
                return {"scores": scores, "thresholds": trained.thresholds}
            logs = logits[0].log_softmax(0).tolist()
            return {"log_scores": dict(zip(trained.classes, logs, strict=True))}

        return predict
