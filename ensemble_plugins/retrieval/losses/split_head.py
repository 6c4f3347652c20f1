"""Members that classify the training classes, as a pytorch-metric-learning loss."""

from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count, check_weight
from ensemble_plugins.core.partition import member_slices
from ensemble_plugins.core.split_head import auto_members, naming_loss
from ensemble_plugins.retrieval.losses.base import CompositeLoss, reduced


class SplitHeadLoss(CompositeLoss):
    """A classification loss in which random groups of channels must each name the class alone.

    The channels are dealt out to the members anew at each call. Train a trunk's features with it,
    and afterwards give them to ``whiten`` with their labels. It holds the classifier, which is not
    deployed, so give ``loss.parameters()`` to an optimiser. Every sample counts, whatever a miner
    chose.

    Args:
        num_classes: the number of training classes. Labels run from 0.
        embedding_size: the width of the features. Their length does not matter.
        members: the number of groups, from 1 to 64. ``"auto"`` gives each about 64 channels, and
            more where there are many classes. With 1 this is a plain classifier.
        label_smoothing: as in torch's cross-entropy.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        members: int | Literal["auto"] = "auto",
        label_smoothing: float = 0.1,
        **kwargs: Any,
    ) -> None:
        check_count("num_classes", num_classes)
        check_count("embedding_size", embedding_size)
        check_weight("label_smoothing", label_smoothing)
        count = auto_members(embedding_size, num_classes) if members == "auto" else members
        check_count("members", count, MAX_MEMBERS)
        super().__init__(**kwargs)
        self.slices = member_slices(embedding_size, [1] * count)
        self.criterion = partial(F.cross_entropy, label_smoothing=label_smoothing)
        self.weight = nn.Parameter(0.01 * torch.randn(num_classes, embedding_size))

    def compute_loss(
        self, embeddings: Tensor, labels: Tensor, indices_tuple: Any, ref_emb: Any, ref_labels: Any
    ) -> dict[str, Any]:
        width = self.weight.shape[1]
        if labels is None or embeddings.shape[1] != width:
            raise ValueError(
                f"SplitHeadLoss needs labels, and features of shape (batch, {width}), got "
                f"{tuple(embeddings.shape)}: set embedding_size to the width of the trunk's output"
            )
        loss = naming_loss(self.criterion, embeddings, self.weight, self.slices, labels)
        return {"loss": reduced(loss)}
