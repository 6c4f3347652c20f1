"""timm's mixup, for batches that hold unlabelled images."""

from timm.data import mixup
from torch import Tensor

from ensemble_plugins.core.objectives import is_labelled


class Mixup(mixup.Mixup):
    """timm's ``Mixup``, with the same arguments, which also takes the label -1.

    The labelled images are mixed with one another. An unlabelled image stays as it is and gets a
    row of -1, which ``EnsembleTask`` leaves to the model's teachers.
    """

    def __call__(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if (known := is_labelled(target)).all():
            return super().__call__(x, target)
        settings = self.num_classes, 1.0, self.label_smoothing, self.multi_label
        rows = mixup.mixup_target(target.clamp(min=0), *settings)
        rows[~known] = -1
        places = known.nonzero()[:, 0].cpu()
        if len(paired := places[len(places) % 2 :]):  # timm mixes pairs
            x[paired], rows[paired] = super().__call__(x[paired], target[paired])
        return x, rows
