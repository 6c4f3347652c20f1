"""Features from several depths of one timm backbone, so that each member can read its own."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice, check_count
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.modes import evaluating
from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.retrieval.network.layouts import Layout, declared_layout, probed_layout

_GEM_POWER = 3
PROBED = "probed_layouts"
"""In the state dict of a trunk whose blocks have another layout than its backbone declares."""


def block_names(backbone: nn.Module) -> list[str]:
    """Return the innermost numbered layers that have parts: in timm, the residual blocks.

    In a network that has none, the convolutions of a plain stack serve (VGG), or else the
    network's own parts (Inception).
    """
    matrices = {
        name: sum(parameter.ndim > 1 for parameter in module.parameters())
        for name, module in backbone.named_modules()
        if name and not isinstance(module, nn.Sequential | nn.ModuleList)
    }
    numbered = (
        [name for name, count in matrices.items() if count > 1 and name[-1].isdecimal()]
        or [name for name, count in matrices.items() if count and name.split(".")[-1].isdecimal()]
        or [name for name, count in matrices.items() if count > 1 and "." not in name]
    )
    return [name for name in numbered if not any(n.startswith(f"{name}.") for n in numbered)]


def shorten(backbone: Any, blocks: int, image_size: Size | None = None) -> None:
    """Take the last ``blocks`` blocks out of a timm model, in place.

    They are the most particular to the classes of its pretraining, and often embed others worse.
    """
    names = block_names(backbone)
    if blocks == 0:
        return
    if type(blocks) is not int or not 0 < blocks < len(names):
        raise ValueError(
            f"dropped_blocks must be below the backbone's {len(names)} blocks, got {blocks!r}"
        )
    for name in names[-blocks:]:
        backbone.set_submodule(name, nn.Identity())
    try:
        with evaluating(backbone):
            backbone(_noise_for(backbone, image_size))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the backbone does not run without {', '.join(names[-blocks:])}: drop fewer blocks"
        ) from error


def _noise_for(backbone: Any, image_size: Size | None) -> Tensor:
    channels, *size = backbone.pretrained_cfg["input_size"]
    shape = 1, channels, *height_and_width(image_size or size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return images.to(next(backbone.parameters()))


class MultiDepthTrunk(nn.Module):
    """Pools the outputs of a backbone's last blocks, and returns them side by side.

    Each part has unit length, and the last is the backbone's own output. Give ``widths`` to
    ``BIEREmbedder`` as ``in_features``. The backbone runs once, so the cost is the pooling alone.

    Args:
        backbone: a timm model, created with ``num_classes=0``.
        depths: the number of parts. If the last stage has too few blocks, several parts come from
            its first block. Or a list of layer names, one for each part except the last.
        pooling: ``"auto"`` takes the generalised mean (GeM) of a map that ends in a ReLU, and is
            otherwise ``"stock"``: the class token if the model uses one, or else the average.
        image_size: a side, or a height and a width, if the backbone cannot take its default.
        probe_layouts: find each layer's channels and class token from a trial image. ``False``
            takes them to lie where they do in the backbone's output, as release 0.2 did.
        dropped_blocks: how many of its last blocks to take out of the backbone, in place. They
            are the most particular to its pretraining, so dropping two often embeds better.
    """

    def __init__(
        self,
        backbone: Any,
        depths: int | Sequence[str] = 3,
        pooling: str = "auto",
        image_size: Size | None = None,
        probe_layouts: bool = True,
        dropped_blocks: int = 0,
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, ("auto", "stock"))
        if not hasattr(backbone, "forward_head") or backbone.num_classes:
            raise ValueError("the backbone must be a timm model, created with num_classes=0")
        shorten(backbone, dropped_blocks, image_size)
        self.dropped_blocks = dropped_blocks
        self.backbone, self.layers = backbone, _layer_names(backbone, depths)
        self.pooling = pooling
        self.register_state_dict_post_hook(_note_settings)
        with evaluating(backbone):
            self._probe(_noise_for(backbone, image_size), depths, pooling, probe_layouts)

    def _probe(
        self, images: Tensor, depths: int | Sequence[str], pooling: str, probe_layouts: bool
    ) -> None:
        """Settle from one image which layers are read, and how each is pooled."""
        backbone, (*inner, final) = self.backbone, self._maps(images)
        maps = dict(zip(self.layers, inner, strict=True))
        self.layouts = declared = {name: declared_layout(backbone, m) for name, m in maps.items()}
        if probe_layouts:
            self.layouts = {
                name: probed_layout(backbone, backbone.get_submodule(name), m, images, final)
                for name, m in maps.items()
            }
        if not isinstance(depths, Sequence) and isinstance(final, Tensor):
            # A member that reads a map finer than the output is weak, unless all of them are.
            positions = [_positions(m, self.layouts[name]) for name, m in maps.items()]
            wanted = _positions(final, declared_layout(backbone, final))
            early = positions.index(wanted) if wanted in positions else 0
            self.layers[:early] = self.layers[early : early + 1] * early
        if any(self.layouts[name] != declared[name] for name in self.layers):
            # Weights that were trained on the other reading must not load unnoticed.
            self.register_buffer(PROBED, torch.ones((), dtype=torch.long, device=images.device))
        read = [*(maps[name] for name in self.layers), final]
        self.gem = [pooling == "auto" and _is_rectified_map(values) for values in read]
        # A head with layers of its own stays: they are pretrained, and must all be trained.
        self.gem[-1] &= backbone.head_hidden_size == backbone.num_features
        self.widths = tuple(part.shape[1] for part in self._pooled(read))

    def _maps(self, images: Tensor) -> list[Any]:
        outputs: dict[nn.Module, Any] = {}
        layers = [self.backbone.get_submodule(name) for name in self.layers]

        def keep(layer: nn.Module, _inputs: Any, output: Any) -> None:
            # A copy, since the next layer may work in place.
            outputs[layer] = (output[0] if isinstance(output, tuple | list) else output).clone()

        with ExitStack() as hooks:
            for layer in set(layers):
                hooks.enter_context(layer.register_forward_hook(keep))
            last = self.backbone.forward_features(images)
        if not all(layer in outputs for layer in layers):
            raise ValueError(f"not all of {self.layers} are run: name other layers as depths")
        return [*(outputs[layer] for layer in layers), last]

    def _pooled(self, maps: list[Any]) -> list[Tensor]:
        if self.gem[-1]:
            layout = declared_layout(self.backbone, maps[-1])
            last = _pool(maps[-1], layout, maps[-1].shape[0], gem=True)
            if self.backbone.training:  # the head that this pooling replaces holds the dropout
                last = F.dropout(last, getattr(self.backbone, "drop_rate", 0.0))
        else:
            last = self.backbone.forward_head(maps[-1])
        distinct = dict(zip(self.layers, zip(maps, self.gem, strict=True), strict=False))
        parts = {
            name: _unit(_pool(values, self.layouts[name], last.shape[0], gem=gem))
            for name, (values, gem) in distinct.items()
        }
        return [*(parts[name] for name in self.layers), _unit(last)]

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self._pooled(self._maps(images)), dim=1)


def _note_settings(trunk: Any, _state: Any, _prefix: str, metadata: dict[str, Any]) -> None:
    """Let a bare state dict be exported, without changing its keys."""
    metadata["ensemble_plugins"] = {"depths": list(trunk.layers), "pooling": trunk.pooling}
    if trunk.dropped_blocks:
        metadata["ensemble_plugins"]["dropped_blocks"] = trunk.dropped_blocks


def _positions(values: Tensor, layout: Layout) -> int:
    return values.numel() // values.shape[-1 if layout.channels_last else 1]


def _is_rectified_map(values: Any) -> bool:
    return isinstance(values, Tensor) and values.ndim == 4 and bool(values.min() >= 0)


def _pool(values: Tensor, layout: Layout, batch: int, *, gem: bool) -> Tensor:
    """Return one vector for each image, shape ``(batch, channels)``."""
    if layout.channels_last:  # a block that works on windows has several rows for each image
        values = values.reshape(batch, -1, values.shape[-1]).transpose(1, 2)
    if layout.class_token:
        return values[:, :, 0]
    values = at_least_float32(values).reshape(*values.shape[:2], -1)
    if not gem:
        return values.mean(2)
    return values.clamp(min=1e-6).pow(_GEM_POWER).mean(2).pow(1 / _GEM_POWER)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(at_least_float32(vectors))


def _layer_names(backbone: nn.Module, depths: int | Sequence[str]) -> list[str]:
    blocks = block_names(backbone)
    if isinstance(depths, Sequence):
        names = [depths] if isinstance(depths, str) else list(depths)
        if unknown := [name for name in names if name not in dict(backbone.named_modules())]:
            raise ValueError(f"the backbone has no layer {unknown[0]!r}: try {blocks[-4:]}")
        return names
    check_count("depths", depths, MAX_MEMBERS)
    if depths > max(1, len(blocks)):
        raise ValueError(
            f"found {len(blocks)} blocks in the backbone, too few for {depths} depths: "
            "name the layers as depths, or set depths=1"
        )
    return blocks[-depths:-1]
