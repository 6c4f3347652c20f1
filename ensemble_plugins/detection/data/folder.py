"""A user's own boxes: a COCO, Pascal VOC or YOLO folder, with its classes and splits."""

from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS

from ensemble_plugins.detection.data.dataset import SplitDataset
from ensemble_plugins.io.boxes.folders import read_box_folder, split_of
from ensemble_plugins.io.boxes.records import checked_size
from ensemble_plugins.io.images import with_examples


@DATASETS.register_module()
class CocoFolderDataset(SplitDataset):
    """A folder of COCO, Pascal VOC or YOLO data. Classes are matched by name.

    Args:
        format: ``"coco"``, ``"voc"`` or ``"yolo"``, for a folder that holds more than one.
        stable_splits: whether the splits that the folder lacks are cut by each image's content,
            or else by the images' order.
    """

    def __init__(
        self, *args: Any, format: str | None = None, stable_splits: bool = True, **kwargs: Any
    ) -> None:
        self.format, self.stable_splits = format, stable_splits
        super().__init__(*args, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        folder = read_box_folder(Path(self.data_root), self.format)
        self._metainfo["classes"] = tuple(folder.classes)
        self._metainfo["stable_splits"] = self.stable_splits  # which any trainer's checkpoint keeps
        labels = {name: label for label, name in enumerate(folder.classes)}
        images, records, flat = split_of(folder.parts, self.split, self.stable_splits), [], []
        for number, image in enumerate(images):
            if unknown := [each.name for each in image.objects if each.name not in labels]:
                raise ValueError(
                    f"{image.path} has the class {unknown[0]!r}, which the training annotations "
                    "lack: correct its name, or add it to their categories"
                )
            instances = [
                {"bbox": each.box, "bbox_label": labels[each.name], "ignore_flag": int(each.crowd)}
                for each in image.objects
                if each.box[2] > each.box[0] and each.box[3] > each.box[1]
            ]
            flat += [image.path] * (len(image.objects) - len(instances))
            width, height = checked_size(image.path, image.stated_size, image.source)
            record = {"img_id": number, "img_path": str(image.path), "instances": instances}
            records.append({**record, "width": width, "height": height})
        self.skipped = folder.skipped + (
            [with_examples("boxes with no area", flat)] if flat else []
        )
        self.sources = [image.source for image in images]
        return records
