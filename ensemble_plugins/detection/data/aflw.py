"""AFLW as an mmdet data set."""

from pathlib import Path
from typing import Any, ClassVar

from mmdet.registry import DATASETS

from ensemble_plugins.detection.data.dataset import SplitDataset, face_record
from ensemble_plugins.io.boxes.folders import cut_split
from ensemble_plugins.io.faces.aflw import read_aflw


@DATASETS.register_module()
class AFLWDataset(SplitDataset):
    """AFLW as distributed, with each face's ellipse and yaw. It has no test set of its own.

    Every tenth image tests, and every tenth of the others validates.
    """

    METAINFO: ClassVar = {"classes": ("face",), "palette": [(0, 255, 0)]}

    def load_data_list(self) -> list[dict[str, Any]]:
        side = {"all": "all", "test": "val"}.get(self.split, "train")
        images, records = cut_split(read_aflw(Path(self.data_root)), side), []
        for number, image in enumerate(cut_split(images, self.split)):
            records.append(face_record(number, image.path, image.ellipses))
            for face, yaw in zip(records[-1]["instances"], image.yaws.tolist(), strict=True):
                face["yaw"] = yaw
        return records
