"""Each teacher's own score and cost, and that of the whole committee, for a comparison."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.checkpoints.load_from import start_file
from ensemble_plugins.app.engine.pipeline import prepare
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.precision import training_precision
from ensemble_plugins.app.engine.scoring import Scorer
from ensemble_plugins.app.engine.teaching.fitting import PlainImages, fit_teachers
from ensemble_plugins.app.engine.teaching.seen import record_of_source
from ensemble_plugins.app.engine.timm_job import timm_job
from ensemble_plugins.core.measures import count_flops
from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.teachers.passing import pass_images
from ensemble_plugins.teachers.teacher import Teacher


def _costs(teacher: Teacher, size: Size) -> dict[str, int]:
    network = teacher.network.cpu()
    weights = [*network.parameters()] or network.buffers()  # an early export has only buffers
    image = torch.zeros(1, teacher.channels or 3, *height_and_width(teacher.size or size))
    return {"parameters": sum(w.numel() for w in weights), "flops": count_flops(network, image)}


def _may_know_the_test(run: Run, source: object) -> bool:
    """A state dict has no record of its images, which a cut test may hold."""
    if not isinstance(source, str) or not start_file(source).exists():
        return False
    is_recorded = record_of_source(run, source) is not None
    is_validation = run.config.test_dataloader.dataset.get("split") == "val"
    return is_validation or not (is_recorded or len(run.job.given_parts(run.config)) > 1)


def score_teachers(run: Run) -> dict[str, Any]:
    """Return the test metrics and costs of the ``members``, and of their ``committee``."""
    run = prepare(run)
    assert run.splits is not None
    assert run.splits.test is not None
    teachers, dataset = (
        fit_teachers(run).teachers,
        DATASETS.build(run.splits.test.loader["dataset"]),
    )
    committee: Any = teachers.committee
    pairs = list(zip(teachers.teachers, committee.heads, strict=True))
    images, readers = (
        PlainImages(run, teachers, dataset.image_paths()),
        [(t, bool(h.own)) for t, h in pairs],
    )
    with training_precision(run.config, run.device):
        vectors = pass_images(
            readers, images, teachers.normalisation, torch.device(run.device)
        ).vectors
    scorer = Scorer(run, run.splits.test)

    def score(features: Callable, logits: Callable, number: int | None = None) -> dict[str, float]:
        """Score one teacher or all, a batch at a time, since the logits may be many."""

        def results(batch: Any) -> list[Any]:
            rows, labels = (batch["data_samples"][key] for key in ("index", "label"))
            own = [each[rows] for each in vectors] if number is None else vectors[number][rows]
            return timm_job(run.job, "teachers").as_results(features(own), logits(own), labels)

        return scorer.score(scorer.collect(results, "teachers"))

    # A query that is a view of its photo would have that photo's own vector.
    has_views = getattr(dataset, "has_views", False)
    doubted = [has_views or _may_know_the_test(run, source) for source in run.config.teachers]
    members: list[dict[str, Any]] = [
        {"name": teacher.name, "weight": share}
        | ({} if knows else score(head.features, head.logits, number))
        | _costs(teacher, dataset.size)
        for number, ((teacher, head), share, knows) in enumerate(
            zip(pairs, teachers.weights, doubted, strict=True)
        )
    ]
    if not (used := [each for each in members if each["weight"]]) or any(doubted):
        return {"members": members, "committee": None}
    costs = {key: sum(each[key] for each in used) for key in ("parameters", "flops")}
    together = score(committee.concatenated, committee.logits)
    return {"members": members, "committee": together | costs | {"members": len(used)}}
