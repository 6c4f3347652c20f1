"""The embedding layer that is split into members."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.boosting import join_members
from ensemble_plugins.core.checks import MAX_MEMBERS, check_count, check_counts
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.partition import split_sizes

FORMAT_VERSION = 1


def check_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    return check_counts("sizes", sizes, MAX_MEMBERS)


def _member_sizes(
    sizes: Sequence[int] | None, embedding_size: int | None, members: int | None, default: int
) -> tuple[int, ...]:
    if sizes is None:
        members = default if members is None else members
        embedding_size = 512 if embedding_size is None else embedding_size
        check_count("members", members, MAX_MEMBERS)
        check_count("embedding_size", embedding_size)
        return split_sizes(embedding_size, range(1, members + 1))
    sizes = check_sizes(sizes)
    if embedding_size not in (None, sum(sizes)) or members not in (None, len(sizes)):
        raise ValueError(f"sizes={sizes} contradicts embedding_size or members: drop them")
    return sizes


class BIEREmbedder(nn.Module):
    """A linear embedding whose output is the deployable vector, in training too.

    The vector has unit length, and its inner product is the weighted sum of the members' cosines.
    The matrix starts orthogonal, and its rows keep unit norm, so that a diversity loss cannot be
    met by shrinking them.

    Args:
        in_features: the width of the trunk's output. Or one width for each member, such as a
            ``MultiDepthTrunk``'s ``widths``: each member then reads its own part of the input.
        sizes: each member's width. Give this, or the next two.
        embedding_size: the total width, 512 by default.
        members: the number of slices of the embedding, 3 by default. Their widths grow with
            their boosting weights.
    """

    member_sizes: Tensor
    format_version: Tensor

    def __init__(
        self,
        in_features: int | Sequence[int],
        sizes: Sequence[int] | None = None,
        *,
        embedding_size: int | None = None,
        members: int | None = None,
    ) -> None:
        super().__init__()
        widths = in_features if isinstance(in_features, Sequence) else [in_features]
        self.widths = check_counts("in_features", widths)
        self.in_features, parts = sum(self.widths), len(self.widths)
        self.sizes = _member_sizes(sizes, embedding_size, members, parts if parts > 1 else 3)
        if parts not in (1, len(self.sizes)):
            raise ValueError(
                f"in_features has {parts} parts for {len(self.sizes)} members: "
                "give one part for each member, or their sum"
            )
        rows = self.sizes if parts > 1 else [sum(self.sizes)]
        self.weights = nn.ParameterList(
            F.normalize(nn.init.orthogonal_(torch.empty(shape)))
            for shape in zip(rows, self.widths, strict=True)
        )
        # With these a bare state dict, which is what PML's trainers save, can be exported.
        self.register_buffer("member_sizes", torch.tensor(self.sizes))
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
        self._latest: dict[str, Tensor] = {}  # DataParallel's replicas share this object

    def parts(self, features: Tensor) -> list[Tensor]:
        """Return the input of each of ``weights``."""
        if features.ndim != 2 or features.shape[1] != self.in_features:
            raise ValueError(
                f"expected features of shape (batch, {self.in_features}), got "
                f"{tuple(features.shape)}: set in_features to the trunk's pooled width, which in "
                "timm is head_hidden_size"
            )
        return list(features.split(list(self.widths), dim=1))

    def activations(self, features: Tensor) -> Tensor:
        """Return the members side by side, before they are normalised."""
        pairs = zip(self.parts(features), self.weights, strict=True)
        return at_least_float32(torch.cat([F.linear(x, F.normalize(w)) for x, w in pairs], dim=1))

    def forward(self, features: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            self._latest["features"] = features.detach()
        return join_members(self.activations(features), self.sizes)

    def latest_features(self) -> Tensor:
        """Return the last batch of inputs, detached, for a diversity loss."""
        if "features" not in self._latest:
            raise ValueError(
                "the diversity loss reads the embedder's last batch, and it has seen none: "
                "pass the loss the same embedder that makes the embeddings"
            )
        return self._latest["features"].to(self.weights[0])

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in ("format_version", "member_sizes"):
            ours = getattr(self, name).tolist()
            stored = state_dict.get(prefix + name, getattr(self, name)).tolist()
            if stored != ours:
                fix = "upgrade ensemble-plugins" if name == "format_version" else "use those sizes"
                raise ValueError(f"the stored embedder has {name} {stored}, not {ours}: {fix}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"in_features={self.widths}, sizes={self.sizes}"


def find_embedder(module: nn.Module) -> BIEREmbedder:
    """Return the embedder inside ``module``, which may be DDP or a whole model."""
    inside = module.modules() if isinstance(module, nn.Module) else ()
    found = [child for child in inside if isinstance(child, BIEREmbedder)]
    if len(found) != 1:
        raise ValueError(
            f"expected one BIEREmbedder, got {type(module).__name__}: pass the embedder"
        )
    return found[0]
