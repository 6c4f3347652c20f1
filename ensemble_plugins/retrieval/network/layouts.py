"""Finding the channels and the class token in the output of a backbone's inner layer.

A timm model declares the layout of its final features alone. Its blocks may have another.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Layout(NamedTuple):
    channels_last: bool
    class_token: bool
    """Whether the first token is a class token, which then stands for the image."""


def declared_layout(backbone: nn.Module, values: Tensor) -> Layout:
    """Return the layout that the backbone's final features would have with as many axes."""
    tokens = values.ndim == 3
    return Layout(
        channels_last=tokens or getattr(backbone, "output_fmt", None) == "NHWC",
        class_token=tokens and getattr(backbone, "global_pool", None) == "token",
    )


def probed_layout(
    backbone: nn.Module, layer: nn.Module, values: Tensor, images: Tensor, final: Any
) -> Layout:
    """Return the layout of ``values``, which ``layer`` gave while ``images`` became ``final``."""
    layout = declared_layout(backbone, values)
    if layout.class_token and isinstance(final, Tensor) and final.ndim == 3:
        # In CaiT, XCiT and ConViT the class token joins the patches only after some blocks.
        missing = final.shape[1] - values.shape[1]
        return layout._replace(class_token=missing != getattr(backbone, "num_prefix_tokens", 1))
    if values.ndim != 4:
        return layout
    height, width = images.shape[2:]

    def is_map(rows: int, columns: int) -> bool:
        return abs(rows * width - columns * height) < max(height, width)

    first, last = is_map(*values.shape[2:]), is_map(*values.shape[1:3])
    if first == last:  # as where windows or patches have an axis of their own
        widths = {len(weight) for weight in layer.parameters() if weight.ndim}
        first, last = values.shape[1] in widths, values.shape[3] in widths
    return layout if first == last else layout._replace(channels_last=last)
