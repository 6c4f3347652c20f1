"""The base of our detection data sets: mmdet's, with images read as a person sees them."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmdet.datasets import BaseDetDataset

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.detection.data.checks import check_placed, require_boxes
from ensemble_plugins.detection.data.records import boxes_of, records_of, wanted_of
from ensemble_plugins.io.faces.fddb import bounding_boxes
from ensemble_plugins.io.images import Levels, check_levels, image_size, read_image

SPLITS = ("trainval", "train", "val", "test", "all")
_THIN = 32  # an image whose sides differ more is tried before training, as it may scale to nothing


def with_image(results: dict[str, Any], rgb: np.ndarray) -> dict[str, Any]:
    """Return ``results`` as mmdet's loading step leaves them."""
    bgr, shape = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), rgb.shape[:2]
    return {**results, "img": bgr, "img_shape": shape, "ori_shape": shape}


def as_float32(results: dict[str, Any]) -> dict[str, Any]:
    """Do what ``to_float32`` asks of mmdet's loading step."""
    return {**results, "img": results["img"].astype(np.float32)}


def load_image(results: dict[str, Any], levels: Levels = None) -> dict[str, Any]:
    """Do the work of ``LoadImageFromFile``, whose decoder fills a truncated image with grey."""
    rgb = np.asarray(read_image(Path(results["img_path"]), levels))
    return with_image({**results, "levels": levels}, rgb)


def load_for_training(results: dict[str, Any], levels: Levels) -> dict[str, Any]:
    """Load an image, and paint over its ignored objects wherever they hide no wanted one.

    They would otherwise train as background. FCOS and RTMDet never read ``gt_instances_ignore``,
    and the assigners that have ``ignore_iof_thr`` skip it in an image with no other object.
    """
    results = load_image(results, levels)
    boxes, wanted = boxes_of(results).round().astype(int).clip(min=0), wanted_of(results)
    if len(wanted) < len(boxes):
        image = results["img"]
        hidden = np.zeros(image.shape[:2], bool)
        for hides, group in (True, np.delete(boxes, wanted, 0)), (False, boxes[wanted]):
            for left, top, right, bottom in group:
                hidden[top:bottom, left:right] = hides
        image[hidden] = image[~hidden].mean(0) if not hidden.all() else 0
    return results


def with_our_loader(pipeline: list[Any], training: bool, levels: Levels) -> list[Any]:
    """Swap the loading step at run time, so that the config stays one that stock mmdet reads."""
    load = partial(load_for_training if training else load_image, levels=levels)

    def swapped(step: Any) -> list[Any]:
        kind = step["type"] if isinstance(step, dict) else ""
        if kind.endswith("AddUnlabelled"):
            return [{"levels": levels, **step}]
        if kind.endswith("LoadImageFromFile"):
            return [load, as_float32] if step.get("to_float32") else [load]
        return [step]

    return [each for step in pipeline for each in swapped(step)]


@contextmanager
def naming_shape(name: object, width: int, height: int) -> Iterator[None]:
    """Report OpenCV's refusal of an image, which is what scaling a side to nothing gives."""
    try:
        yield
    except cv2.error as error:
        raise ValueError(
            f"cannot resize {name}, which is {width} x {height} ({error.err}): crop or remove it"
        ) from error


class SplitDataset(BaseDetDataset):
    """A data set that finds its own files under ``data_root``, for one split.

    ``load_data_list`` sets ``sources``, the annotation files of the split, and may set
    ``skipped``, a line for each kind of thing that it left out.
    """

    levels: Levels = None

    def __init__(
        self,
        data_root: str,
        split: str,
        pipeline: list[Any] | None = None,
        levels: Levels = None,
        leave_out: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        check_choice("split", split, SPLITS)
        check_levels(levels)
        self.split, self.levels, self.leave_out = split, levels, set(leave_out)
        self.sources: list[Path] = []
        self.skipped: list[str] = []
        training = split not in ("val", "test") and not kwargs.get("test_mode")
        steps = with_our_loader(pipeline or [], training, levels)
        super().__init__(data_root=data_root, pipeline=steps, **kwargs)

    def filter_data(self) -> list[dict[str, Any]]:
        """Check the records, which mmengine has just loaded."""
        loaded: list[dict[str, Any]] = vars(self)["data_list"]
        records = self.data_list = [r for r in loaded if r["img_path"] not in self.leave_out]
        check_placed(records)
        for record in records:
            _cut_at_edges(record)
        if self.pipeline.transforms:  # not only looked at
            require_boxes(records, self.sources or [self.data_root], self.split)
            thinnest = max(records, key=_thinness)
            if _thinness(thinnest) > _THIN:
                self._through_pipeline(copy.deepcopy(thinnest))
        return super().filter_data()

    def _through_pipeline(self, record: dict[str, Any]) -> Any:
        with naming_shape(record["img_path"], record["width"], record["height"]):
            return self.pipeline(record)

    def prepare_data(self, index: int) -> Any:
        return self._through_pipeline(self.get_data_info(index))

    def image_paths(self) -> list[Path]:
        return [Path(record["img_path"]) for record in records_of(self)]


def _cut_at_edges(record: dict[str, Any]) -> None:
    """A detector's boxes end at the photo's edge, so no other box could be found."""
    boxes = boxes_of(record).clip(0, [record["width"], record["height"]] * 2)
    for instance, box in zip(record["instances"], boxes, strict=True):
        instance["bbox"] = box.tolist()
        if (box[2:] <= box[:2]).any():
            instance["ignore_flag"] = 1


def _thinness(record: dict[str, Any]) -> float:
    return max(record["width"] / record["height"], record["height"] / record["width"])


def face_record(number: int, path: Path, ellipses: np.ndarray) -> dict[str, Any]:
    """Return an image's record. A face's box is the tightest around it, cut at the edge."""
    width, height = image_size(path)
    boxes = bounding_boxes(ellipses).clip(0, [width, height, width, height])
    faces = [{"bbox": box, "bbox_label": 0, "ignore_flag": 0} for box in boxes.tolist()]
    record = {"img_id": number, "img_path": str(path), "instances": faces}
    return {**record, "width": width, "height": height, "ellipses": ellipses}
