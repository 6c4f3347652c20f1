"""The sizes that a config may leave as ``None``, since the data or the backbone decides them."""

from mmdet.registry import DATASETS, MODELS
from mmengine import Config

from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.config import nested_dicts


def fill_sizes(config: Config, trained: Checkpoint | None) -> None:
    """Set ``num_classes``, and the ``in_channels`` of the neck after a ``TimmBackbone``."""
    heads = [node for node in nested_dicts(config.model) if node.get("num_classes", 0) is None]
    if heads:
        dataset = config.test_dataloader.dataset if trained else config.train_dataloader.dataset
        classes = list(DATASETS.build({**dataset, "pipeline": []}).metainfo["classes"])
        if trained and classes != trained.classes:
            raise ValueError(
                f"{trained.path} was trained on the classes {trained.classes}, and the data has "
                f"{classes}: list the same categories, in the same order"
            )
        for head in heads:
            head["num_classes"] = len(classes)
    neck = config.model.get("neck")
    if isinstance(neck, dict) and neck.get("in_channels", 0) is None:
        neck["in_channels"] = MODELS.build(config.model.backbone).model.feature_info.channels()
