"""Arrays and tensors of pixels, as pictures."""

import numpy as np
import torch
from PIL import Image

_CHANNELS = (1, 3, 4)


def _channels_last(pixels: np.ndarray, *, usually_first: bool) -> np.ndarray:
    if pixels.ndim == 3:
        first, last = pixels.shape[0] in _CHANNELS, pixels.shape[2] in _CHANNELS
        pixels = pixels.transpose(1, 2, 0) if first and (usually_first or not last) else pixels
    if pixels.ndim < 2 or not pixels.size or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"an array of shape {pixels.shape} is no image: give (height, width), or that with "
            "1, 3 or 4 channels first or last, or a batch of those with channels"
        )
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _picture(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype == np.uint16 and pixels.ndim == 2:
        return Image.fromarray(pixels)  # read as a 16-bit file is
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(
            f"an array of {pixels.dtype} must run from 0 to {white}, and this one runs from "
            f"{pixels.min():g} to {pixels.max():g}: give the pixels before any normalisation"
        )
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def pictures_in(array: np.ndarray | torch.Tensor) -> list[Image.Image]:
    """Return the picture in a grey, RGB or RGBA array, or each of a batch.

    Where the shape allows both, a tensor has its channels first and an array has them last.
    """
    is_tensor = isinstance(array, torch.Tensor)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    batch = array if array.ndim == 4 else array[None]
    return [_picture(_channels_last(pixels, usually_first=is_tensor)) for pixels in batch]
