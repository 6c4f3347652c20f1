"""Fitting a config's teachers to the run's images."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import overridden, shortened
from ensemble_plugins.app.engine.config.epochs import auto_epochs
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.framing import FRAMING
from ensemble_plugins.app.engine.data.images import LabelledImages, Normalise
from ensemble_plugins.app.engine.data.trained_on import union_of
from ensemble_plugins.app.engine.run import Run, Teaching
from ensemble_plugins.app.engine.runner.hooks.teaching import teaching_settings
from ensemble_plugins.app.engine.runner.precision import training_precision
from ensemble_plugins.app.engine.teaching.seen import seen_images
from ensemble_plugins.app.engine.timm_job import TimmJob, timm_job, trained_start
from ensemble_plugins.core.checks import MAX_MEMBERS, check_count
from ensemble_plugins.core.sizes import check_size, mean_side, scaled_to
from ensemble_plugins.io.copies import are_copies, without_near_copies
from ensemble_plugins.io.images import expand_images
from ensemble_plugins.io.inspection import inspect_images
from ensemble_plugins.io.labels.samples import Sample
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.signatures import signatures_of
from ensemble_plugins.teachers.frozen import IMAGENET, Teachers
from ensemble_plugins.teachers.loading import LARGEST_SIDE, load_teacher, module_teacher
from ensemble_plugins.teachers.teacher import Teacher

_LEAST_SIDE = 160  # teachers lose much of their lead on smaller images


class PlainImages:
    """Whole images for ``Teachers``: of the student's shape, at the largest teacher's size."""

    def __init__(self, run: Run, teachers: Teachers, paths: list[Path], source: Any = None) -> None:
        tested = run.config.test_dataloader.dataset
        side = max(mean_side(each.size or tested.size) for each in teachers.teachers)
        framing = {key: tested[key] for key in FRAMING if key in tested}
        size, self.scale = scaled_to(tested.size, side), Normalise(teachers.normalisation).scale
        self.images = LabelledImages([Sample(path, "") for path in paths], [""], size, **framing)
        self.digests = [f.digest + repr((size, framing)).encode() for f in inspect_images(paths)]
        self.labels = source.labels if source else [None] * len(paths)
        self.classes = source and source.metainfo["classes"]

    def __len__(self) -> int:
        return len(self.images)

    def __getitems__(self, rows: list[int]) -> list[torch.Tensor]:
        return [*self.scale(torch.stack([*in_threads(self.images.inputs, rows)]))]


def _load_teachers(config: Config) -> list[Teacher]:
    check_count("the number of teachers", len(config.teachers), MAX_MEMBERS)
    tested = config.test_dataloader.dataset.size
    usual = scaled_to(tested, min(max(mean_side(tested), _LEAST_SIDE), LARGEST_SIDE))
    check_size("teaching.size", size := teaching_settings(config)["size"] or usual)
    return [load_teacher(source, size, config.model.name) for source in config.teachers]


def _frozen_student(run: Run) -> Teacher:
    """Return the student as it starts, which is with the weights of any ``load_from``."""
    name, size = "(the student, frozen)", run.config.test_dataloader.dataset.size
    if start := trained_start(run.config):
        with torch.random.fork_rng([]):
            return replace(run.job.as_teacher(start), name=name)
    return module_teacher(timm_job(run.job, "teachers").pretrained_network(run.config), name, size)


def has_committee(run: Run) -> bool:
    """A detector's teachers are part of its model instead."""
    return isinstance(run.job, TimmJob) and bool(run.config.get("teachers"))


def _every_image(dataset: Any) -> set[Path]:
    return {*dataset.image_paths(), *getattr(dataset, "unlabelled", ())}


def _unlabelled_images(run: Run, datasets: Mapping[str, Any]) -> list[Path]:
    train = datasets["train"]
    given = expand_images([Path(run.config.unlabelled)]) if run.config.get("unlabelled") else []
    if not (given := sorted({*given, *getattr(train, "unlabelled", ())})):
        return []
    others = [each for name, each in datasets.items() if name != "train"]
    if "split" in (settings := run.config.train_dataloader.dataset):  # a trial tests on validation
        others.append(DATASETS.build({**settings, "split": "all"}))
    # A table's unlabelled rows are held out with the rest of their group.
    held_out = sorted(set().union(*map(_every_image, others)) - _every_image(train))
    kept = without_near_copies(given, held_out)
    labelled = are_copies(signatures_of(kept), signatures_of(train.image_paths()))
    kept = [path for path, known in zip(kept, labelled, strict=True) if not known]
    left_out = f", without {len(given) - len(kept):,} copies of labelled or held-out ones"
    say(f"unlabelled: {len(kept):,} images" + left_out * (len(kept) < len(given)), once=True)
    return kept


def fit_teachers(run: Run) -> Teaching:
    assert run.splits is not None
    datasets = {name: DATASETS.build(each["dataset"]) for name, each in run.splits.loaders.items()}
    train, held, student = datasets["train"], datasets.get("validation"), _frozen_student(run)
    stated = {**IMAGENET, **student.normalisation, **(run.config.model.get("preprocessing") or {})}
    teachers = Teachers(_load_teachers(run.config), stated)
    paths, unlabelled = train.image_paths(), _unlabelled_images(run, datasets)
    with training_precision(run.config, run.device):
        teachers.fit(
            PlainImages(run, teachers, paths, train),
            student=student,
            val=held and PlainImages(run, teachers, held.image_paths(), held),
            unlabelled=PlainImages(run, teachers, unlabelled),
            seen=seen_images(run, teachers.teachers, len(train.metainfo["classes"])),
            weigh=not getattr(train, "has_views", False),  # whose vectors are their photo's
            device=run.device,
        )
    ids = {path: number for number, path in enumerate(paths + unlabelled)}
    return Teaching(teachers, unlabelled, None if teaching_settings(run.config)["live"] else ids)


def _record(teachers: Teachers, unlabelled: list[Path]) -> dict[str, Any]:
    *accuracies, students, together = teachers.accuracies
    trios = zip(teachers.teachers, teachers.weights, accuracies, strict=True)
    return {
        "members": [{"name": t.name, "weight": share, "accuracy": own} for t, share, own in trios],
        "committee_accuracy": together,
        "frozen_student_accuracy": students,
        "unlabelled_images": len(unlabelled),
        "seconds": teachers.seconds,
    }


def _say_verdicts(record: dict[str, Any]) -> None:
    for each in record["members"]:
        verdict = "not scored, since it trained on these images or may have"
        if each["accuracy"] is not None:
            verdict = f"held-out accuracy {each['accuracy']:.3f}"
        say(f"teacher {each['name']}: {verdict}, weight {each['weight']:.2f}", once=True)
    if record["frozen_student_accuracy"] is None:
        say(
            "load_from trained on the images that compare it with the teachers, which favours it: "
            "add validation images that it has not seen"
        )


def consult_teachers(run: Run) -> Run:
    """Return the run with its fitted teachers, unless none of them beats the frozen student."""
    if not has_committee(run):
        return run
    with config_errors():
        teachers, unlabelled, _ = teaching = fit_teachers(run)
    _say_verdicts(record := _record(teachers, unlabelled))
    run = replace(run, notes={**run.notes, "teachers": record})
    is_taught = any(teachers.weights)
    if run.has_auto_epochs:  # which counted every unlabelled file
        used = auto_epochs(run.config, len(unlabelled) * is_taught)
        run = replace(run, config=shortened(run.config, used / auto_epochs(run.config)))
    if not is_taught:
        say("No teacher is better than the student on these images, so it trains without them")
        return run
    config = overridden(run.config, {})
    weight = teaching_settings(config)["weight"]
    timm_job(run.job, "teachers").add_projections(config, teachers.widths, weight)
    assert run.splits is not None
    seen = union_of([run.splits.trained_on, signatures_of(unlabelled)])
    return replace(
        run, config=config, teaching=teaching, splits=replace(run.splits, trained_on=seen)
    )
