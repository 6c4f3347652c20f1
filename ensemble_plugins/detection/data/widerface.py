"""WIDER FACE, from its official files, as an mmdet data set."""

from pathlib import Path
from typing import Any, ClassVar

from mmdet.registry import DATASETS

from ensemble_plugins.detection.data.dataset import SplitDataset
from ensemble_plugins.io.boxes.folders import cut_split
from ensemble_plugins.io.faces.widerface import OCCLUSION_LEVELS, part_file, read_widerface
from ensemble_plugins.io.images import image_size


@DATASETS.register_module()
class WIDERFaceTextDataset(SplitDataset):
    """WIDER FACE as distributed. Its validation set tests, and a tenth of the rest validates.

    Args:
        min_size: faces with a shorter side, like invalid ones, are neither hits nor mistakes.
        **kwargs: ``data_root``, ``split``, and those of mmdet's data sets.
    """

    METAINFO: ClassVar = {"classes": ("face",), "palette": [(0, 255, 0)]}

    def __init__(self, *args: Any, min_size: float = 0, **kwargs: Any) -> None:
        self.min_size = min_size
        super().__init__(*args, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        root = Path(self.data_root)
        parts = {"test": ["val"], "all": ["train", "val"]}.get(self.split, ["train"])
        self.sources = [part_file(root, part) for part in parts]
        images = [image for part in parts for image in read_widerface(root, part)]
        records = []
        for number, image in enumerate(cut_split(images, self.split)):
            width, height = image_size(image.path)
            small = (image.boxes[:, 2:] - image.boxes[:, :2] < self.min_size).any(1)
            faces = [
                {"bbox": box, "bbox_label": 0, "ignore_flag": int(ignored)}
                | {"occlusion": OCCLUSION_LEVELS[level]}
                for box, ignored, level in zip(
                    image.boxes.tolist(), image.invalid | small, image.occlusion, strict=True
                )
            ]
            record = {"img_id": number, "img_path": str(image.path), "instances": faces}
            records.append({**record, "width": width, "height": height})
        return records
