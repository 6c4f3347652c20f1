"""What merging needs to know of embeddings."""

from collections.abc import Sequence
from typing import Any

import torch

from ensemble_plugins.core.similarity import join_embeddings
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.retrieval.model import TimmEmbedder
from ensemble_plugins.retrieval.teachers import Teachers
from ensemble_plugins.retrieval.trained import load_model

drawn_at_random = ("embedder.",)  # whitening draws a rotation


def model_of(checkpoint: Checkpoint) -> TimmEmbedder:
    return load_model(checkpoint)


def combine(outputs: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Join the members' vectors of one batch, so that a cosine is the mean of theirs."""
    members = [torch.stack([sample["vector"] for sample in output]) for output in outputs]
    sizes = tuple(member.shape[1] for member in members)
    return [{"vector": vector, "sizes": sizes} for vector in join_embeddings(members)]


def teach(student: TimmEmbedder, teachers: Sequence[TimmEmbedder], **settings: Any) -> None:
    """Make the student learn the teachers' mean similarities. ``Teachers`` has the settings."""
    student.learn_from(Teachers(teachers, **settings))
