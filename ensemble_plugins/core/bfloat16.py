"""Whether bfloat16 is fast on a device. Where it is emulated, it is slower than float32."""

import torch


def has_bfloat16(kind: str) -> bool:
    """Whether this machine's device of that type has the instructions."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return kind == "cpu" and torch.cpu._is_avx512_bf16_supported()
