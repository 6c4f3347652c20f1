"""Members that each see one window of a feature map, and share every layer after it."""

from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import checkpointing, taps
from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.partition import random_windows


class _Cutter(taps.Hook):
    def act(self, state: "Windows", args: tuple[Any, ...], output: Any) -> Tensor:
        return state.cut(output)


_CUTTER = _Cutter("windows")


class Windows:
    """For one pass, appends a windowed copy of the batch for each member to a layer's output.

    The model's own ``forward`` then runs them all at once. Later batch norms keep statistics of
    the joined batch, which are the ones that the whole maps were trained with.
    """

    def __init__(self, model: nn.Module, settings: Settings, opened: taps.Taps) -> None:
        self.members, self.side = settings.members, settings.window_side
        self.channels_last = taps.is_channels_last(model)
        self.runs = taps.Record(str(settings.window_layer), checkpointed=opened.checkpointed)
        self.layer = opened.locate(model, self.runs.name)

    def open(self) -> None:
        _CUTTER.open(self.layer, self)

    def close(self) -> None:
        _CUTTER.close(self.layer)

    def cut(self, maps: Any) -> Tensor:
        if not isinstance(maps, Tensor) or maps.ndim != 4:
            raise ValueError("its output is not a map with rows and columns")
        self.runs.values.append(None)
        rows, columns = maps.shape[1:3] if self.channels_last else maps.shape[2:]
        seen = random_windows(self.members * len(maps), rows, columns, self.side, maps.device)
        # As in dropout, what is left is scaled to keep the map's mean.
        scales = (seen / seen.float().mean((1, 2), keepdim=True)).to(maps.dtype)
        scales = scales.unsqueeze(3 if self.channels_last else 1)
        return torch.cat([maps, *(maps * scale for scale in scales.chunk(self.members))])

    def separate(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whole maps' logits, and the windows' as ``(members, batch, classes)``."""
        self.runs.read()
        if self.runs.checkpointed:  # it restores the random state, so the windows are the same
            checkpointing.during_backward(logits, self.open, self.close)
        copies = logits.unflatten(0, (1 + self.members, -1))
        return copies[0], at_least_float32(copies[1:])


def leave_uncut(model: nn.Module, settings: Settings, logits: Tensor) -> None:
    """Have a checkpointed pass without windows repeated without, beside others that had them."""
    if logits.requires_grad and checkpointing.is_on(model):
        close = Windows(model, settings, taps.Taps(checkpointed=True)).close
        checkpointing.during_backward(logits, close, close)


def check_windows(model: nn.Module, settings: Settings) -> None:
    """Refuse a layer that windows cannot be cut from."""
    windows = Windows(model, settings, taps.Taps())
    windows.open()
    try:
        with taps.trial_run(model) as images, torch.no_grad():
            if len(model(images.repeat(2, 1, 1, 1))) != 2 * (1 + settings.members):
                raise ValueError("it is not run exactly once")
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"cannot cut windows from {settings.window_layer!r} of {taps.model_name(model)} "
            f"({error}): name a whole stage or block that no connection skips"
        ) from error
    finally:
        windows.close()
