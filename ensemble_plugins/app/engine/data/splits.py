"""The one place that decides which images a run trains, validates and tests on."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import nested_dicts, overridden
from ensemble_plugins.app.engine.config.merge_plan import MergePlan
from ensemble_plugins.app.engine.data.selection import in_scope, takes, with_images_of
from ensemble_plugins.app.engine.job import Job, Loader
from ensemble_plugins.app.engine.runner.hooks.validation import validation_settings

ALL_BUT_VAL = "all_but_val"


class TooFewImagesError(ValueError):
    """A data set's split is too small to train or score on."""


class Part(NamedTuple):
    """Images that are scored, and the metrics that score them."""

    loader: Loader
    evaluator: Any


@dataclass(frozen=True)
class Splits:
    train: Loader
    validation: Part | None
    """Only where something is fitted or chosen on it."""
    test: Part | None
    """None where every image trains."""
    trained_on: np.ndarray | None = None
    """The signatures of all the images that the run's model will have learnt from."""

    @property
    def loaders(self) -> dict[str, Loader]:
        scored = {"validation": self.validation, "test": self.test}
        return {"train": self.train} | {name: part.loader for name, part in scored.items() if part}


def _with_split(loader: Loader, split: str) -> Loader:
    return {**loader, "dataset": {**loader["dataset"], "split": split}}


def _hold_out(config: Config) -> tuple[Loader, Part]:
    """Return the validation part, after the training loader that leaves it out."""
    train, own = config.train_dataloader, config.get("val_dataloader")
    evaluator = config.get("val_evaluator") or config.get("test_evaluator")
    if not own and "split" not in train.dataset:
        raise ValueError("the config has no validation data: add val_dataloader and val_evaluator")
    loader = own or _with_split(config.test_dataloader, "val")
    if not own and loader["dataset"].get("type") == train.dataset.get("type"):
        # The test may have a folder of its own, from which nothing is to be fitted.
        loader["dataset"] = with_images_of(loader["dataset"], {**train.dataset, "split": "val"})
    if "split" in train.dataset and loader["dataset"].get("split") == "val":
        with in_scope(config):
            is_all = train.dataset.split.startswith("all") and takes(train.dataset, "class_folders")
        train = _with_split(train, ALL_BUT_VAL if is_all else "train")
    return train, Part(loader, evaluator)


def refuse_to_choose_on_test(config: Config, what: str, way_out: str = "") -> None:
    """Stop where ``val_dataloader`` reads the test annotations, as in most of mmdet's configs."""
    val, test = (
        {
            Path(node.get("data_root") or "", node["ann_file"])
            for node in nested_dicts(loader)
            if node.get("ann_file")
        }
        for loader in (config.get("val_dataloader"), config.test_dataloader)
    )
    is_ours = config.test_dataloader.dataset.get("split") == "val"
    if val & test or (config.get("val_dataloader") == config.test_dataloader and not is_ours):
        raise ValueError(
            f"{what} on the test set, which val_dataloader reads too: "
            f"give it annotations of its own{way_out}"
        )


def tested_on_validation(config: Config) -> Config:
    """Return a config that tests on its validation images, and does not train on them."""
    train, (loader, evaluator) = _hold_out(config)
    changes = {"train_dataloader": train, "test_dataloader": loader, "test_evaluator": evaluator}
    return overridden(overridden(config, dict.fromkeys(changes)), changes)


def why_no_validation(config: Config) -> str | None:
    """Say why no images can be held out, if that is so."""
    train, validation = _hold_out(config)
    try:
        with in_scope(config):
            for loader in train, validation.loader:
                DATASETS.build(loader["dataset"])
    except TooFewImagesError as error:
        return str(error)
    return None


def _needs_validation(config: Config) -> bool:
    plan, validate = MergePlan.of(config), validation_settings(config)
    if greedy := bool(plan and plan.validates):
        if config.get("all_data"):
            raise ValueError(
                "a greedy merge needs validation images outside the training and test sets: "
                "add a val split, or set merge.method=average"
            )
        refuse_to_choose_on_test(config, "a greedy merge would choose its members")
        if _hold_out(config)[1].loader == config.test_dataloader:
            warnings.warn(
                "the merge is chosen on the images that score it, which flatters it", stacklevel=1
            )
    if validate and validate["keep_best"]:
        way_out = ", or set validate.keep_best=False"
        refuse_to_choose_on_test(config, "`validate` would choose weights", way_out)
    if config.get("validate") and not validate:
        warnings.warn("all the images train, so `validate` has none and is off", stacklevel=1)
    calibrates = config.get("calibrate") is True
    if calibrates and (cause := why_no_validation(config)):
        warnings.warn(f"the model is not calibrated, since {cause}", stacklevel=1)
        calibrates = False
    return greedy or calibrates or bool(validate)


def training_splits(config: Config) -> Splits:
    """Hold the validation images out only if the run fits or chooses something on them."""
    test = None if config.get("all_data") else Part(config.test_dataloader, config.test_evaluator)
    if _needs_validation(config):
        return Splits(*_hold_out(config), test)
    return Splits(config.train_dataloader, None, test)


def merging_splits(job: Job, config: Config) -> tuple[Splits, Splits]:
    """Return the splits of a ``merge`` that chooses on validation images, and of one that cannot.

    The first reads no test images. The second trains on the validation images, and is tested.
    """
    if config.train_dataloader.dataset.get("split") in ("train", "all", ALL_BUT_VAL):
        config = overridden(config, {"train_dataloader": {"dataset": {"split": "trainval"}}})
    train, validation = _hold_out(config)
    if job.given_parts(config) == {"train", "val"}:  # timm's layout, whose val a run would test on
        train = _with_split(train, "trainval")
        validation = validation._replace(loader=_with_split(validation.loader, "test"))
    test = Part(config.test_dataloader, config.test_evaluator)
    return Splits(train, validation, validation), Splits(config.train_dataloader, None, test)
