"""AFLW as an mmdet data set."""

from pathlib import Path
from typing import Any, ClassVar

from mmdet.registry import DATASETS

from ensemble_plugins.detection.dataset import SplitDataset, cut_split
from ensemble_plugins.io.aflw import read_aflw
from ensemble_plugins.io.fddb import bounding_boxes
from ensemble_plugins.io.images import image_size


@DATASETS.register_module()
class AFLWDataset(SplitDataset):
    """AFLW as distributed, with each face's ellipse and yaw. It has no test set of its own.

    Every tenth image validates, and also serves as ``"test"``.
    """

    METAINFO: ClassVar = {"classes": ("face",), "palette": [(0, 255, 0)]}

    def load_data_list(self) -> list[dict[str, Any]]:
        split = {"trainval": "train", "test": "val"}.get(self.split, self.split)
        records = []
        for number, image in enumerate(cut_split(read_aflw(Path(self.data_root)), split)):
            width, height = image_size(image.path)
            boxes = bounding_boxes(image.ellipses).clip(0, [width, height, width, height])
            faces = [
                {"bbox": box, "bbox_label": 0, "ignore_flag": 0, "yaw": yaw}
                for box, yaw in zip(boxes.tolist(), image.yaws.tolist(), strict=True)
            ]
            record = {"img_id": number, "img_path": str(image.path), "instances": faces}
            records.append({**record, "width": width, "height": height, "ellipses": image.ellipses})
        return records
