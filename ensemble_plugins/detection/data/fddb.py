"""FDDB as an mmdet data set."""

from pathlib import Path
from typing import Any, ClassVar

from mmdet.registry import DATASETS

from ensemble_plugins.detection.data.dataset import SplitDataset, face_record
from ensemble_plugins.io.faces.fddb import fold_file, read_folds

FOLDS = {
    "trainval": range(1, 9),
    "train": range(1, 8),
    "val": (8,),
    "test": (9, 10),
    "all": range(1, 11),
}


@DATASETS.register_module()
class FDDBDataset(SplitDataset):
    """FDDB as distributed. Folds 1-7 are for training, 8 for validation and 9-10 for testing.

    A face's box is the tightest around its ellipse, cut at the image's edge. It takes
    ``data_root``, ``split``, and the arguments of mmdet's data sets.
    """

    METAINFO: ClassVar = {"classes": ("face",), "palette": [(0, 255, 0)]}

    def load_data_list(self) -> list[dict[str, Any]]:
        root, folds = Path(self.data_root), FOLDS[self.split]
        self.sources = [fold_file(root, fold) for fold in folds]
        images = read_folds(root, folds)
        return [face_record(n, image.path, image.ellipses) for n, image in enumerate(images)]
