"""mmdet's record of one image and its objects."""

from typing import Any

import numpy as np

Record = dict[str, Any]


def records_of(dataset: Any) -> list[Record]:
    return [dataset.get_data_info(index) for index in range(len(dataset))]


def boxes_of(record: Record) -> np.ndarray:
    return np.array([each["bbox"] for each in record["instances"]], float).reshape(-1, 4)


def wanted_of(record: Record) -> np.ndarray:
    return np.flatnonzero([not each.get("ignore_flag") for each in record["instances"]])
