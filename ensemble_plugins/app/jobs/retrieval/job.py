"""Retrieval, as the engine sees it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import faiss  # noqa: F401 - so that its absence shows before training, not after
import torch
from matplotlib.figure import Figure
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.data.images import write_digits
from ensemble_plugins.app.engine.data.splits import ALL_BUT_VAL
from ensemble_plugins.app.engine.deploy.export import write_program
from ensemble_plugins.app.engine.deploy.predictions import Predictor
from ensemble_plugins.app.engine.timm_job import TimmJob
from ensemble_plugins.app.jobs.retrieval import metric, sampler  # noqa: F401 - registers them
from ensemble_plugins.app.jobs.retrieval.checkpoints import load_embedder, load_model
from ensemble_plugins.app.jobs.retrieval.dataset import RetrievalImages
from ensemble_plugins.app.jobs.retrieval.distillation import Distillation
from ensemble_plugins.app.jobs.retrieval.embedding import Embedding
from ensemble_plugins.app.jobs.retrieval.encoder import Encoder
from ensemble_plugins.app.jobs.retrieval.foreign_checkpoints import as_trained, from_own_model
from ensemble_plugins.app.jobs.retrieval.hooks import StartEmbedderHook, WhitenEmbedderHook
from ensemble_plugins.app.jobs.retrieval.pictures import contact_sheet
from ensemble_plugins.app.jobs.retrieval.rejection import BestScores
from ensemble_plugins.core.similarity import join_embeddings
from ensemble_plugins.core.sizes import height_and_width
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.formats import EMBEDDING, is_bare_embedder
from ensemble_plugins.io.labels.samples import Sample
from ensemble_plugins.retrieval import evaluate
from ensemble_plugins.teachers.teacher import Teacher


class RetrievalJob(TimmJob):
    metric, is_pretrained = "recall@1", True
    new_layers = ("embedder.",)  # whitening draws a rotation

    config_keys = TimmJob.config_keys | {"calibrate"}
    load_model = staticmethod(load_model)
    from_own_model = staticmethod(from_own_model)

    def add_projections(self, config: Config, widths: list[int], weight: float | None) -> None:
        config.model.teacher_widths = widths
        if weight is not None:
            config.model.teacher_weight = weight

    def as_results(self, vectors: Tensor, logits: Tensor, labels: Tensor) -> list[Any]:
        return [{"vector": vector, "sizes": (len(vector),)} for vector in vectors]

    def frozen_score(self, vectors: Tensor, labels: Tensor) -> tuple[str, float]:
        if labels.bincount().max() < 2:  # no image has a match
            return "map@r", 0.0
        return "map@r", evaluate(vectors.float() - vectors.float().mean(0), labels)["map@r"]

    def scorer_of_outputs(
        self, trained: Checkpoint, samples: list[Sample] | None, exact: Tensor
    ) -> tuple[str, Callable[[Tensor], float]]:
        labels = [sample.label for sample in samples or ()]
        if len(set(labels)) < len(labels):
            return self.metric, lambda vectors: evaluate(vectors, labels, ks=[1])[self.metric]
        return "cosine", lambda vectors: (vectors * exact).sum(1).mean().item()

    def as_teacher(self, source: Checkpoint | Path) -> Teacher:
        model = Embedding.of(source)
        return Teacher(model.network, model.normalisation, height_and_width(model.resizing["size"]))

    def calibrate(self, checkpoint: Checkpoint, given: float | list[Any]) -> Checkpoint:
        """Store the score below which a query is probably not in the catalogue."""
        if isinstance(given, float):
            return checkpoint.with_meta(calibration={"threshold": given})
        vectors = torch.stack([sample["vector"] for sample in given]).float()
        facts = (torch.stack([each[key] for each in given]) for key in metric.FACTS)
        best = BestScores.of(vectors, *facts)
        threshold = best.balanced_threshold()
        return checkpoint.with_meta(calibration={"threshold": threshold, **best.errors(threshold)})

    def combine(self, outputs: Sequence[list[Any]]) -> list[Any]:
        """Join the members' vectors, so that a cosine is the mean of theirs."""
        members = [torch.stack([sample["vector"] for sample in output]) for output in outputs]
        sizes = tuple(member.shape[1] for member in members)
        return [{"vector": vector, "sizes": sizes} for vector in join_embeddings(members)]

    def teach(self, student: Any, teachers: Sequence[Any], **settings: Any) -> None:
        student.learn_from(Distillation(student, teachers, **settings))

    def write_demo_data(self, folder: Path) -> None:
        write_digits(lambda _number, digit: folder / str(digit))

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        super().configure(config, trained)
        size = config.test_dataloader.dataset.size
        if trained is None:
            if config.get("all_data") and config.train_dataloader.dataset.split != ALL_BUT_VAL:
                config.train_dataloader.dataset.split = "all"
            settings = {k: v for k, v in config.train_dataloader.dataset.items() if k != "type"}
            if height_and_width(settings["size"]) != height_and_width(size):
                raise ValueError(
                    f"training images are {settings['size']} pixels and test images {size}: "
                    "set both"
                )
            config.model.num_classes = len(RetrievalImages(**settings).metainfo["classes"])
            ours = [{"type": StartEmbedderHook.__name__}]
            if config.model.get("split_head") is not None:
                ours.append({"type": WhitenEmbedderHook.__name__})
            hooks = config.get("custom_hooks") or []
            config.custom_hooks = [*hooks, *(hook for hook in ours if hook not in hooks)]
        else:
            config.model.preprocessing = load_model(trained).preprocessing
            config.model.num_classes = trained.config["model"]["num_classes"]
            config.model.pretrained = False
            config.model.teacher_widths = trained.config["model"].get("teacher_widths")
            threshold = trained.meta.get("calibration", {}).get("threshold")
            for node in nested_dicts(config.test_evaluator):
                if threshold is not None and node.get("type") == "RetrievalMetric":
                    node.setdefault("threshold", threshold)
        config.model.image_size = size

    def import_checkpoint(
        self, checkpoint: Checkpoint, config: Config | None, data: dict[str, Any] | None
    ) -> Checkpoint:
        if EMBEDDING in checkpoint.content:
            return as_trained(checkpoint, config)
        return super().import_checkpoint(checkpoint, config, data)

    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        if is_bare_embedder(checkpoint.content):
            embedder = load_embedder(checkpoint)
            return embedder, torch.randn(2, embedder.in_features)
        embedding = Embedding.of(checkpoint)
        return embedding.network, torch.randn(2, *embedding.timm_keywords["input_size"])

    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        network, inputs = self.deployed(checkpoint)
        description: dict[str, Any] = {"input_size": inputs.shape[1:]}
        if not is_bare_embedder(checkpoint.content):
            embedding = Embedding.of(checkpoint)
            embedding.write(folder)
            description = embedding.timm_keywords
        write_json(folder / "config.json", description)
        return write_program(network.to(memory_format=torch.contiguous_format), inputs, folder)

    def onnx_description(self, checkpoint: Checkpoint) -> tuple[list[str], dict[str, Any]]:
        if is_bare_embedder(checkpoint.content):
            return ["vector"], {}
        embedding = Embedding.of(checkpoint)
        facts = {"preprocessing": embedding.timm_keywords, "threshold": embedding.threshold}
        return ["vector"], facts

    def predictor(
        self, source: Checkpoint | Path, device: str, network: nn.Module | None = None
    ) -> Predictor:
        model = Embedding.of(source)
        encoder = Encoder(replace(model, network=network or model.network), device)
        return lambda image: {"vector": encoder.embed([image])[0].tolist()}

    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        figures = {}
        for name in [*details][:2]:
            figure = figures[f"Nearest neighbours, {name} (green: same class)"] = Figure((5.5, 4.6))
            axes = figure.add_axes((0, 0, 1, 1))
            axes.imshow(contact_sheet(details[name]))
            axes.set_axis_off()
        return figures
