"""mmdet's dense heads, trained with grid loss. Each takes its stock arguments, and ``grid``."""

from typing import Any, ClassVar

from mmdet.models.dense_heads import ATSSHead, FCOSHead, GFLHead, RetinaHead, RTMDetSepBNHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import MODELS
from torch import Tensor, nn

from ensemble_plugins.detection.data.erasing import occlusion_masks
from ensemble_plugins.detection.heads.grid import GridLoss


class GridHead(BaseDenseHead):
    """Adds grid loss to the stock head that follows it among a class's bases.

    ``forward`` and prediction stay stock. ``grid`` holds the keywords of :class:`GridLoss`.
    """

    classifier_name: ClassVar[str]

    def __init__(self, *args: Any, grid: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.loss_cls.use_sigmoid:
            raise ValueError(
                "grid loss needs a score for each class: set loss_cls.use_sigmoid=True"
            )
        classifiers, towers = self._branches()
        tower_channels = [next(_convolutions(layer)).in_channels for layer in towers[0]]
        self.grid = GridLoss(classifiers[0], tower_channels, **(grid or {}))

    def _branches(self) -> tuple[list[Any], list[Any]]:
        classifier = getattr(self, self.classifier_name)
        if isinstance(classifier, nn.ModuleList):  # one for each level
            return list(classifier), list(self.cls_convs)
        return [classifier], [self.cls_convs]

    def loss(self, x: tuple[Tensor, ...], batch_data_samples: list[Any]) -> dict[str, Any]:
        with self.grid.watch(*self._branches(), self.loss_cls) as step:
            losses = super().loss(x, batch_data_samples)
        step.occluded = occlusion_masks(batch_data_samples)
        return {**losses, **self.grid(step, self.loss_cls, self.num_classes)}


def _convolutions(layer: nn.Module) -> Any:
    return (module for module in layer.modules() if hasattr(module, "in_channels"))


@MODELS.register_module()
class GridRetinaHead(GridHead, RetinaHead):
    """``RetinaHead`` with its own arguments, and ``grid``, a dict of grid loss's settings."""

    classifier_name = "retina_cls"


@MODELS.register_module()
class GridFCOSHead(GridHead, FCOSHead):
    """``FCOSHead`` with its own arguments, and ``grid``, a dict of grid loss's settings."""

    classifier_name = "conv_cls"


@MODELS.register_module()
class GridATSSHead(GridHead, ATSSHead):
    """``ATSSHead`` with its own arguments, and ``grid``, a dict of grid loss's settings."""

    classifier_name = "atss_cls"


@MODELS.register_module()
class GridGFLHead(GridHead, GFLHead):
    """``GFLHead`` with its own arguments, and ``grid``, a dict of grid loss's settings."""

    classifier_name = "gfl_cls"


@MODELS.register_module()
class GridRTMDetHead(GridHead, RTMDetSepBNHead):
    """``RTMDetSepBNHead`` with its own arguments, and ``grid``, a dict of grid loss's settings."""

    classifier_name = "rtm_cls"


STOCK_HEADS = {head.__name__: head.__bases__[1].__name__ for head in GridHead.__subclasses__()}
