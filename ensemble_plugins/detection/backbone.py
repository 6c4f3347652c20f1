"""Any timm model as an mmdet backbone.

mmdet has none of its own, so an export carries a copy of this file: import only the hosts here.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@MODELS.register_module(force=True)  # an export's copy may be imported beside this one
class TimmBackbone(BaseModule):
    """The feature maps of a timm model, channels first.

    Args:
        model_name: any name that ``timm.create_model`` takes.
        pretrained: start training from timm's weights. Nothing is downloaded for inference.
        out_indices: which of the model's feature maps to return. The default is the last three.
        strides: the stride that the anchors expect of each map. A map at another one, such as
            a ViT's, is resampled.
        norm_eval: keep batch norm's statistics fixed, as mmdet's backbones do.
        model_kwargs: passed to ``timm.create_model``, such as ``dynamic_img_size`` for a ViT.
        frozen_stride: do not train the ``pretrained`` layers up to the last map of this stride.
            4 corresponds to ``frozen_stages=1`` in mmdet's ResNet.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool = False,
        out_indices: Sequence[int] = (-3, -2, -1),
        strides: Sequence[int] | None = None,
        norm_eval: bool = True,
        model_kwargs: dict[str, Any] | None = None,
        frozen_stride: int = 0,
    ) -> None:
        import timm

        super().__init__()
        if strides is not None and len(strides) != len(out_indices):
            raise ValueError(f"give a stride for each of out_indices {out_indices}, got {strides}")
        options = {"features_only": True, "out_indices": tuple(out_indices), **(model_kwargs or {})}
        self.create = partial(timm.create_model, model_name, **options)
        self.model = self.create()
        self.pretrained, self.strides, self.norm_eval = pretrained, strides, norm_eval
        early = [each for each in self.model.feature_info if each["reduction"] <= frozen_stride]
        if pretrained and early:
            self._freeze_through(early[-1]["module"])

    def _freeze_through(self, module: str) -> None:
        parameters = dict(self.model.named_parameters())
        prefix = f"{module}.".replace(".", "_")  # timm flattens some names: stages.0 to stages_0
        inside = [name.replace(".", "_").startswith(prefix) for name in parameters]
        last = max((place for place, found in enumerate(inside) if found), default=-1)
        for parameter in list(parameters.values())[: last + 1]:
            parameter.requires_grad_(False)

    @property
    def normalisation(self) -> dict[str, Any]:
        """The keywords of ``DetDataPreprocessor`` that timm's weights were trained with."""
        given = self.model.pretrained_cfg
        scaled = {key: [round(255 * value, 4) for value in given[key]] for key in ("mean", "std")}
        return {**scaled, "bgr_to_rgb": True, "rgb_to_bgr": False}

    def init_weights(self) -> None:
        if self.pretrained:
            # A backbone cannot see the preprocessor, and mmdet's own train.py sets nothing for it.
            print_log(f"TimmBackbone needs data_preprocessor={self.normalisation}", "current")
            self.model.load_state_dict(self.create(pretrained=True).state_dict())

    def train(self, mode: bool = True) -> nn.Module:
        super().train(mode)
        for module in self.modules():
            if self.norm_eval and isinstance(module, _BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = list(self.model(images))
        if getattr(self.model, "output_fmt", None) == "NHWC":
            maps = [each.permute(0, 3, 1, 2) for each in maps]
        for level, stride in enumerate(self.strides or ()):
            size = tuple(-(-side // stride) for side in images.shape[2:])
            if maps[level].shape[2:] != size:
                maps[level] = F.interpolate(maps[level], size, mode="bilinear")
        # Some models leave their maps channels last in memory, which compiled RoIAlign misreads.
        return tuple(each.contiguous() for each in maps)
