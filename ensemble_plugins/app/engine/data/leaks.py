"""Keeping the images that train apart from those that are scored, by their content."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.load_from import WEB, open_source, start_file
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.data.contents import Contents
from ensemble_plugins.app.engine.data.selection import in_scope
from ensemble_plugins.app.engine.data.splits import ALL_BUT_VAL, Part, Splits, TooFewImagesError
from ensemble_plugins.app.engine.data.trained_on import trained_on, union_of
from ensemble_plugins.app.engine.job import Job, Loader
from ensemble_plugins.io.images import with_examples
from ensemble_plugins.io.progress import say


class AlreadySeenError(ValueError):
    """A model trained on the images that should score it."""


def _without(images: Contents, unwanted: np.ndarray, why: str) -> Loader:
    if unwanted.any():
        say(with_examples(why, [images.paths[row] for row in np.flatnonzero(unwanted)]))
    return images.without(unwanted)


def unseen(config: Config, part: Part, seen: np.ndarray | None, by: str, least: float = 0) -> Part:
    """Return the part without the images that ``by`` trained on.

    More than the fraction ``least`` of it must remain.
    """
    if seen is None or not len(seen):
        return part
    with in_scope(config):
        images = Contents(part.loader)
        if not (found := images.copies_of(seen, with_groups=True)).any():
            return part
        if images.is_ours and (~found).mean() > least:
            loader = _without(images, found, f"not scored, since {by} trained on them")
            try:
                return part._replace(loader=Contents(loader).loader)
            except TooFewImagesError:
                pass
    raise AlreadySeenError(
        f"{by} trained on {found.sum():,} of the {len(found):,} images that would score it, such "
        f"as {images.paths[found.argmax()]}: give it images that it has not seen"
    )


def _place(source: str) -> str:
    return source if "://" in source else str(start_file(source))


def _starts(config: Config) -> list[str]:
    """Return ``load_from``, and the weights that the model names in timm's or mmdet's own way."""
    named = []
    for node in nested_dicts(config.get("model")):
        named.append(node.get("checkpoint") if node.get("type") == "Pretrained" else None)
        named += [
            node.get("checkpoint_path"),
            (node.get("pretrained_cfg_overlay") or {}).get("file"),
        ]
        named.append(str(node.get("model_name")).partition("local-dir:")[2])
    places = [_place(str(name)) for name in named if name]
    places = [p for p in places if p.startswith(WEB) or "://" not in p]  # not a host's own zoo
    ours = [place for place in places if place.partition("?")[0].endswith((".pth", ".safetensors"))]
    return [_place(config.load_from), *ours] if config.get("load_from") else ours


def source_files(config: Config) -> list[str]:
    """Return the files and addresses of the weights that a run starts from or learns from."""
    names = [*_starts(config), *(config.get("teachers") or ()), *config.get("unseen_by", ())]
    places = dict.fromkeys(_place(name) for name in names if name and isinstance(name, str))
    return [place for place in places if "://" in place or Path(place).is_file()]


def _unseen_by_sources(config: Config, splits: Splits) -> Splits:
    """What a run's start or its teachers trained on can only leave the scored images."""
    for name in source_files(config):
        seen = trained_on(open_source(name), config)
        is_start = name in _starts(config)
        test, validation = splits.test, splits.validation
        # A teacher usually trained on the validation images. Its student has still not seen them.
        if test and (is_start or test.loader["dataset"].get("split") != "val"):
            test = unseen(config, test, seen, name)
        if validation and is_start:
            try:
                validation = unseen(config, validation, seen, name)
            except AlreadySeenError as error:
                raise ValueError(f"{error}, or turn off `calibrate` and `validate`") from None
        splits = Splits(splits.train, validation, test, union_of([splits.trained_on, seen]))
    return splits


def remove_leaks(job: Job, config: Config, splits: Splits) -> Splits:
    """Return splits that share no picture, with the record of what the run's model will have seen.

    A copy leaves the training images, so that the test stays whole.
    """
    splits = _unseen_by_sources(config, splits)
    with in_scope(config):
        train = Contents(splits.train)
        tested, validated = (
            Contents(p.loader) if p else None for p in (splits.test, splits.validation)
        )
    found = train.copies_of(union_of(p.signatures if p else None for p in (tested, validated)))
    if len(found) and found.all():
        raise ValueError(
            f"every training image, such as {train.paths[0]}, is a copy of one that is held out: "
            "give the splits different images, or pass --all-data to train without a test"
        )
    loader = _without(train, found, "not trained on, as copies of held-out images")
    seen = [train.signatures[~found], splits.trained_on]
    if validated and loader["dataset"].get("split") == ALL_BUT_VAL:  # they join for the last epochs
        seen.append(validated.signatures)
    splits = replace(splits, train=loader, trained_on=union_of(seen))
    if not (splits.validation and tested and validated) or tested.loader == validated.loader:
        return splits
    repeated = validated.copies_of(tested.signatures)
    is_cut = validated.is_ours and repeated.any() and "val" not in job.given_parts(config)
    if is_cut and not repeated.all():
        loader = _without(validated, repeated, "not validated on, as copies of test images")
        return replace(splits, validation=splits.validation._replace(loader=loader))
    if validated.is_ours and 2 * repeated.sum() > len(repeated):
        raise ValueError(
            f"most validation images, such as {validated.paths[repeated.argmax()]}, are copies of "
            "test images, so the model would be selected on its test set: remove one of the two "
            "splits"
        )
    return splits
