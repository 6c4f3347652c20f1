"""The two networks of the published 32-pixel experiments, as timm models."""

from typing import Any

from timm.models import build_model_with_cfg, checkpoint_seq, generate_default_cfgs, register_model
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn

_INPUT = {"input_size": (3, 32, 32), "crop_pct": 1.0, "mean": (0.47,) * 3, "std": (0.25,) * 3}
default_cfgs = generate_default_cfgs(
    {
        name: {**_INPUT, "num_classes": 10, "classifier": "fc"}
        for name in ("cifar_quick", "cifar_resnet32")
    }
)


class _SmallNet(nn.Module):
    """timm's model contract around ``stages``, a ``neck`` that ends flat, and a classifier."""

    def __init__(
        self, stages: list[nn.Module], neck: nn.Module, widths: tuple[int, int], num_classes: int
    ) -> None:
        super().__init__()
        self.stages, self.neck = nn.Sequential(*stages), neck
        self.num_features, self.head_hidden_size = widths
        self.grad_checkpointing = False
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.reset_classifier(num_classes)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"blocks": r"^stages\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.fc: nn.Module = nn.Identity()
        if num_classes:
            self.fc = nn.Linear(self.head_hidden_size, num_classes)
            nn.init.normal_(self.fc.weight, std=0.01)

    def forward_features(self, x: Tensor) -> Tensor:
        return checkpoint_seq(self.stages, x) if self.grad_checkpointing else self.stages(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.neck(x)
        return x if pre_logits else self.fc(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class CifarQuick(_SmallNet):
    """Caffe's CIFAR-10 Quick, for 32-pixel images. The published experiments use width 2."""

    def __init__(
        self, num_classes: int = 10, in_chans: int = 3, width: float = 2, drop_rate: float = 0.0
    ) -> None:
        narrow, wide = round(32 * width), round(64 * width)
        stages: list[nn.Module] = [
            nn.Sequential(
                nn.Conv2d(in_chans, narrow, 5, padding=2), nn.MaxPool2d(3, 2, 1), nn.ReLU()
            ),
            nn.Sequential(
                nn.Conv2d(narrow, narrow, 5, padding=2), nn.ReLU(), nn.AvgPool2d(3, 2, 1)
            ),
            nn.Sequential(nn.Conv2d(narrow, wide, 5, padding=2), nn.ReLU(), nn.AvgPool2d(3, 2, 1)),
        ]
        hidden = [
            nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Dropout(drop_rate))
            for inputs in (wide * 4 * 4, 128)
        ]
        super().__init__(stages, nn.Sequential(nn.Flatten(), *hidden), (wide, 128), num_classes)


class CifarResNet32(_SmallNet):
    """ResNet-32. ``stages.0`` is the stem, and the other three stages have five blocks each."""

    def __init__(
        self, num_classes: int = 10, in_chans: int = 3, width: float = 1, drop_rate: float = 0.0
    ) -> None:
        channels = round(16 * width)
        stem = nn.Conv2d(in_chans, channels, 3, padding=1, bias=False)
        stages: list[nn.Module] = [nn.Sequential(stem, nn.BatchNorm2d(channels), nn.ReLU())]
        for stride in (1, 2, 2):
            wider = channels * stride
            shortcut = downsample_conv(channels, wider, 1, stride) if stride > 1 else None
            first = BasicBlock(channels, wider, stride, shortcut)
            stages.append(nn.Sequential(first, *(BasicBlock(wider, wider) for _ in range(4))))
            channels = wider
        neck = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(drop_rate))
        super().__init__(stages, neck, (channels, channels), num_classes)


@register_model
def cifar_quick(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build_model_with_cfg(CifarQuick, "cifar_quick", pretrained, **kwargs)


@register_model
def cifar_resnet32(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build_model_with_cfg(CifarResNet32, "cifar_resnet32", pretrained, **kwargs)
