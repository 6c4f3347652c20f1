"""From a config's teachers to the lessons that its student trains on."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count
from ensemble_plugins.core.sizes import check_size, mean_side, scaled_to
from ensemble_plugins.engine.config.editing import overridden, shortened
from ensemble_plugins.engine.config.epochs import auto_epochs
from ensemble_plugins.engine.config.errors import config_errors
from ensemble_plugins.engine.data.trained_on import joined
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.runner.hooks.teaching import teaching_settings
from ensemble_plugins.engine.teaching.seen import seen_images
from ensemble_plugins.engine.teaching.vectors import vectors_of
from ensemble_plugins.engine.timm_job import TimmJob, timm_job
from ensemble_plugins.io.copies import are_copies, without_near_copies
from ensemble_plugins.io.images import expand_images
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.signatures import signatures_of
from ensemble_plugins.teachers.committee import WIDTH, Examples, fit_committee
from ensemble_plugins.teachers.lessons import Lessons
from ensemble_plugins.teachers.loading import LARGEST_SIDE, load_teacher, module_teacher
from ensemble_plugins.teachers.teacher import Teacher

_LEAST_SIDE = 160  # teachers lose much of their lead on smaller images
_MOST_OWN_LOGITS = 2**26  # images times classes


def load_teachers(config: Config) -> list[Teacher]:
    check_count("the number of teachers", len(config.teachers), MAX_MEMBERS)
    tested = config.test_dataloader.dataset.size
    usual = scaled_to(tested, min(max(mean_side(tested), _LEAST_SIDE), LARGEST_SIDE))
    check_size("teaching.size", size := teaching_settings(config)["size"] or usual)
    return [load_teacher(source, size, config.model.name) for source in config.teachers]


def frozen_student(run: Run) -> Teacher:
    """Return the student as it starts, which is with the weights of any ``load_from``."""
    job, name = timm_job(run.job, "a committee"), "(the student, frozen)"
    if start := job.trained_start(run.config):
        with torch.random.fork_rng([]):
            return replace(job.as_teacher(start), name=name)
    return module_teacher(job.pretrained_network(run.config), name)


def uses_own_head(teacher: Teacher, classes: list[str], images: int) -> bool:
    """Whether it names these classes itself, and its logits for all the images fit in memory."""
    return teacher.classes == classes and images * len(classes) <= _MOST_OWN_LOGITS


def has_committee(run: Run) -> bool:
    """A detector's teachers are part of its model instead."""
    return isinstance(run.job, TimmJob) and bool(run.config.get("teachers"))


def _every_image(dataset: Any) -> set[Path]:
    return {*dataset.image_paths(), *getattr(dataset, "unlabelled", ())}


def lesson_images(run: Run, datasets: Mapping[str, Any]) -> tuple[Any, list[Path], list[Path]]:
    """Return the validation set if it can weigh teachers, then the labelled and other images."""
    train, held = datasets["train"], datasets.get("validation")
    held = held if held and held.metainfo["classes"] == train.metainfo["classes"] else None
    others = [each for name, each in datasets.items() if name != "train"]
    if "split" in (settings := run.config.train_dataloader.dataset):  # a trial tests on validation
        others.append(DATASETS.build({**settings, "split": "all"}))
    # A table's unlabelled rows are held out with the rest of their group.
    scored = sorted(set().union(*map(_every_image, others)) - _every_image(train))
    labelled = train.image_paths() + (held.image_paths() if held else [])
    return held, labelled, _unlabelled_images(run, train, scored)


def _unlabelled_images(run: Run, train: Any, held_out: list[Path]) -> list[Path]:
    given = expand_images([Path(run.config.unlabelled)]) if run.config.get("unlabelled") else []
    if not (given := sorted({*given, *getattr(train, "unlabelled", ())})):
        return []
    kept = without_near_copies(given, held_out)
    labelled = are_copies(signatures_of(kept), signatures_of(train.image_paths()))
    kept = [path for path, known in zip(kept, labelled, strict=True) if not known]
    left_out = f", without {len(given) - len(kept):,} copies of labelled or held-out ones"
    say(f"unlabelled: {len(kept):,} images" + left_out * (len(kept) < len(given)), once=True)
    return kept


def fit_lessons(run: Run, teachers: list[Teacher]) -> tuple[Lessons, dict[str, Any]]:
    """Return the lessons, and a record of each teacher's weight and held-out accuracy."""
    assert run.splits is not None
    datasets = {
        name: DATASETS.build(loader["dataset"]) for name, loader in run.splits.loaders.items()
    }
    train, (held, labelled, unlabelled) = datasets["train"], lesson_images(run, datasets)
    classes = train.metainfo["classes"]
    paths, student = labelled + unlabelled, frozen_student(run)
    has_head = [uses_own_head(teacher, classes, len(paths)) for teacher in teachers]
    passes = [
        vectors_of(run, teacher, paths, with_logits=own)
        for teacher, own in zip(teachers, has_head, strict=True)
    ]
    passes.append(vectors_of(run, student, labelled))
    vectors, seen = [each.values for each in passes], seen_images(run, teachers, len(classes))

    def examples(name: str, values: list[torch.Tensor], start: int = 0) -> Examples:
        labels = torch.tensor(datasets[name].labels)
        return Examples([v[start : start + len(labels)] for v in values], labels, seen.get(name))

    other_classes, validation = None, datasets.get("validation")
    if validation and not held and seen and seen["train"].any():
        more = [vectors_of(run, each, validation.image_paths()) for each in (*teachers, student)]
        other_classes = examples("validation", [each.values for each in more])
        passes += more
    started = time.monotonic()
    committee = fit_committee(
        examples("train", vectors),
        held and examples("validation", vectors, len(train)),
        len(classes),
        has_head,
        weighs=not getattr(train, "has_views", False),  # whose vectors are their photo's
        other_classes=other_classes,
    )
    rows = {str(path): row for row, path in enumerate(paths)}
    live = teachers if teaching_settings(run.config)["live"] else []
    *accuracies, students, together = committee.accuracies
    trios = zip(teachers, committee.shares.tolist(), accuracies, strict=True)
    return Lessons(committee, rows, vectors[:-1], unlabelled, live), {
        "members": [{"name": t.name, "weight": share, "accuracy": own} for t, share, own in trios],
        "committee_accuracy": together,
        "frozen_student_accuracy": students,
        "unlabelled_images": len(unlabelled),
        "seconds": sum(each.seconds for each in passes) + time.monotonic() - started,
    }


def _say_verdicts(record: dict[str, Any]) -> None:
    for each in record["members"]:
        verdict = "not scored, since it trained on these images or may have"
        if each["accuracy"] is not None:
            verdict = f"held-out accuracy {each['accuracy']:.3f}"
        say(f"teacher {each['name']}: {verdict}, weight {each['weight']:.2f}")
    if record["frozen_student_accuracy"] is None:
        say(
            "load_from trained on the images that compare it with the teachers, which favours it: "
            "add validation images that it has not seen"
        )


def consult_teachers(run: Run) -> Run:
    """Return the run with its teachers' lessons, unless none of them beats the frozen student."""
    if not has_committee(run):
        return run
    with config_errors():
        lessons, record = fit_lessons(run, load_teachers(run.config))
    _say_verdicts(record)
    run = replace(run, notes={**run.notes, "teachers": record})
    is_taught = bool(lessons.committee.weights.any())
    if run.has_auto_epochs:  # which counted every unlabelled file
        used = auto_epochs(run.config, len(lessons.unlabelled) * is_taught)
        run = replace(run, config=shortened(run.config, used / auto_epochs(run.config)))
    if not is_taught:
        say("No teacher is better than the student on these images, so it trains without them")
        return run
    config = overridden(run.config, {})
    timm_job(run.job, "a committee").add_projections(
        config, WIDTH, teaching_settings(config)["weight"]
    )
    assert run.splits is not None
    seen = joined([run.splits.trained_on, signatures_of(lessons.unlabelled)])
    return replace(run, config=config, lessons=lessons, splits=replace(run.splits, trained_on=seen))
