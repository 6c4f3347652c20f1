"""Retrieval, as the engine sees it."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import faiss  # noqa: F401 - so that its absence shows before training, not after
import torch
from matplotlib.figure import Figure
from mmengine import Config
from PIL import Image
from timm.data import create_transform
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from ensemble_plugins.core.similarity import join_embeddings
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.data.images import write_digits
from ensemble_plugins.engine.deploy.export import write_program
from ensemble_plugins.engine.timm_job import TimmJob
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.retrieval.runner import metric, sampler  # noqa: F401 - registers them
from ensemble_plugins.retrieval.runner.checkpoints import (
    Encoder,
    load_embedder,
    load_model,
    require_finite,
)
from ensemble_plugins.retrieval.runner.dataset import RetrievalImages
from ensemble_plugins.retrieval.runner.distillation import Distillation
from ensemble_plugins.retrieval.runner.model import StartEmbedderHook
from ensemble_plugins.retrieval.runner.pictures import contact_sheet


class RetrievalJob(TimmJob):
    metric = "recall@1"
    new_layers = ("embedder.",)  # whitening draws a rotation

    load_model = staticmethod(load_model)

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
            if config.get("all_data"):
                config.train_dataloader.dataset.split = "all"
            settings = {k: v for k, v in config.train_dataloader.dataset.items() if k != "type"}
            if settings["size"] != size:
                raise ValueError(
                    f"training images are {settings['size']} pixels and test images {size}: "
                    "set both"
                )
            config.model.num_classes = len(RetrievalImages(**settings).metainfo["classes"])
            hook, hooks = {"type": StartEmbedderHook.__name__}, config.get("custom_hooks") or []
            config.custom_hooks = hooks if hook in hooks else [*hooks, hook]
        else:
            config.model.preprocessing = load_model(
                trained
            ).preprocessing  # refuses a bare embedder
            config.model.num_classes = trained.config["model"]["num_classes"]
            config.model.pretrained = False
        config.model.image_size = size

    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        if not checkpoint.config:
            embedder = load_embedder(checkpoint)
            return embedder, torch.randn(2, embedder.in_features)
        model = load_model(checkpoint)
        return model.network(), torch.randn(2, 3, model.image_size, model.image_size)

    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        network, inputs = self.deployed(checkpoint)
        description: dict[str, Any] = {"input_size": inputs.shape[1:]}
        if checkpoint.config:  # in the terms of timm's create_transform
            images = checkpoint.resizing
            description |= load_model(checkpoint).preprocessing
            description |= {"interpolation": images["interpolation"]}
            description |= {"crop_pct": images["crop_share"]}
            description |= {"crop_mode": images.get("crop_mode", "center")}
        write_json(folder / "config.json", description)
        return write_program(network.to(memory_format=torch.contiguous_format), inputs, folder)

    def predictor(
        self, source: Checkpoint | Path, device: str
    ) -> Callable[[Image.Image], dict[str, Any]]:
        """Return a function from an upright RGB image to its ``vector``."""
        if isinstance(source, Checkpoint):
            encoder = Encoder(source, device)
            return lambda image: {"vector": encoder.embed([image])[0].tolist()}
        description = json.loads((source / "config.json").read_bytes())
        if "mean" not in description:
            raise ValueError(f"{source} holds an embedder alone, which takes no images")
        transform = create_transform(**description)
        program = torch.export.load(source / "model.pt2")
        network = move_to_device_pass(program, device).module()

        @torch.no_grad()
        def predict_one(image: Image.Image) -> dict[str, Any]:
            vectors = network(transform(image)[None].to(device)).cpu().numpy()
            require_finite(vectors, source, [image])
            return {"vector": vectors[0].tolist()}

        return predict_one

    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        figures = {}
        for name in ("ensemble", "baseline"):
            figure = figures[f"Nearest neighbours, {name} (green: same class)"] = Figure((5.5, 4.6))
            axes = figure.add_axes((0, 0, 1, 1))
            axes.imshow(contact_sheet(details[name]))
            axes.set_axis_off()
        return figures


JOB = RetrievalJob()
