"""Members that each see one window of a feature map, and share every layer after it."""

from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.classification import taps
from ensemble_plugins.classification.settings import Settings
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.partition import random_windows


class Windows:
    """A forward hook that, while open, appends a windowed copy of the batch for each member.

    The model's own ``forward`` then runs them all at once. Later batch norms keep statistics of
    the joined batch, which are the ones that the whole maps were trained with.
    """

    def __init__(self, model: nn.Module, settings: Settings, *, channels_last: bool) -> None:
        self.members, self.side = settings.members, settings.window_side
        self.channels_last, self.open = channels_last, True
        taps.find_layer(model, str(settings.window_layer)).register_forward_hook(self)
        try:
            with taps.trial_run(model) as images, torch.no_grad():
                if len(model(images.repeat(2, 1, 1, 1))) != 2 * (1 + self.members):
                    raise ValueError("it is not run exactly once")
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"cannot cut windows from {settings.window_layer!r} of {taps.model_name(model)} "
                f"({error}): name a whole stage or block that no connection skips"
            ) from error
        self.open = False

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], maps: Any) -> Tensor | None:
        if not self.open:
            return None
        if not isinstance(maps, Tensor) or maps.ndim != 4:
            raise ValueError("its output is not a map with rows and columns")
        rows, columns = maps.shape[1:3] if self.channels_last else maps.shape[2:]
        seen = random_windows(self.members * len(maps), rows, columns, self.side, maps.device)
        # As in dropout, what is left is scaled to keep the map's mean.
        scales = (seen / seen.float().mean((1, 2), keepdim=True)).to(maps.dtype)
        scales = scales.unsqueeze(3 if self.channels_last else 1)
        return torch.cat([maps, *(maps * scale for scale in scales.chunk(self.members))])

    def separate(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whole maps' logits, and the windows' as ``(members, batch, classes)``."""
        copies = logits.unflatten(0, (1 + self.members, -1))
        return copies[0], at_least_float32(copies[1:])
