"""The config key ``amp``, and the faster arithmetic that a GPU trains with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from ensemble_plugins.core.bfloat16 import has_bfloat16


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Trains in bfloat16 without loss scaling. mmengine's ``AmpOptimWrapper`` refuses a CPU."""

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(get_device(), torch.bfloat16):
            yield


def optim_wrapper_type(config: Config, device: str) -> str | None:
    """Return the wrapper that gives the config's ``amp``.

    ``"auto"`` means bfloat16 where the device has the instructions, and float16 on an older GPU.
    """
    amp, kind = config.get("amp", False), torch.device(device).type
    if amp not in (True, False, "auto"):
        raise ValueError(f'amp must be True, False or "auto", got {amp!r}')
    if amp == "auto":
        amp = kind == "cuda" or has_bfloat16(kind)
    stated = config.optim_wrapper.get("type")
    if not amp:
        return stated
    if kind == "cuda" and stated != "AmpOptimWrapper":  # which may have settings of its own
        in_bfloat16 = has_bfloat16(kind)
    else:
        in_bfloat16 = kind == "cpu"
    return BFloat16OptimWrapper.__name__ if in_bfloat16 else "AmpOptimWrapper"


def training_precision(config: Config, device: str) -> torch.autocast:
    """Return the autocast in which the config trains."""
    wrapper, kind = optim_wrapper_type(config, device), torch.device(device).type
    if wrapper == "AmpOptimWrapper":
        return torch.autocast(kind, getattr(torch, config.optim_wrapper.get("dtype") or "float16"))
    return torch.autocast(kind, torch.bfloat16, wrapper == BFloat16OptimWrapper.__name__)


def _with_second_column(conv: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    maps, *others = inputs
    return torch.nn.functional.pad(maps, (0, 1)) if maps.shape[-1] == 1 else maps, *others


@contextmanager
def sound_convolutions(model: torch.nn.Module, config: Config) -> Iterator[None]:
    """Avoid a fault of torch's bfloat16 on a CPU: wrong gradients at stride 2 on a map one wide.

    A column of zeros is what the padding holds there, so the outputs are the same.
    """
    with ExitStack() as stack:
        if get_device() == "cpu" and config.optim_wrapper.get("type") == "BFloat16OptimWrapper":
            for conv in model.modules():
                if isinstance(conv, torch.nn.Conv2d) and conv.stride[1] > 1:
                    is_centred = conv.kernel_size[1] == 2 * int(conv.padding[1]) + 1
                    if is_centred and conv.padding_mode == "zeros" and conv.padding[1]:
                        stack.enter_context(conv.register_forward_pre_hook(_with_second_column))
        yield


@contextmanager
def fast_kernels(config: Config) -> Iterator[None]:
    """On a GPU, multiply in TF32, and let cuDNN time its algorithms if the image size is fixed."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as stack:
        if get_device() == "cuda" and not cudnn.deterministic:
            is_fixed = "size" in config.train_dataloader["dataset"]
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = (config.get("env_cfg") or {}).get("cudnn_benchmark", is_fixed)
            # torch 2.9 added a second switch, and refuses to read the first if the two disagree.
            newer = getattr(matmul, "fp32_precision", None)
            if newer != "tf32" and not matmul.allow_tf32:
                if newer:
                    stack.callback(setattr, matmul, "fp32_precision", newer)
                stack.callback(setattr, matmul, "allow_tf32", False)
                matmul.allow_tf32 = True
        yield
