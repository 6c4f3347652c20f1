"""Each teacher's own score and cost, and that of the whole committee, for a comparison."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.registry import DATASETS

from ensemble_plugins.core.measures import count_flops
from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.engine.checkpoints.load_from import start_file
from ensemble_plugins.engine.pipeline import prepare
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.scoring import Scorer
from ensemble_plugins.engine.teaching.lessons import fit_lessons, load_teachers
from ensemble_plugins.engine.teaching.seen import record_of_source
from ensemble_plugins.engine.teaching.vectors import vectors_of
from ensemble_plugins.engine.timm_job import timm_job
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
    teachers, dataset = load_teachers(run.config), DATASETS.build(run.splits.test.loader["dataset"])
    committee, paths = fit_lessons(run, teachers)[0].committee, dataset.image_paths()
    pairs = list(zip(teachers, committee.heads, strict=True))
    vectors = [vectors_of(run, t, paths, with_logits=bool(head.own)).values for t, head in pairs]
    scorer = Scorer(run, run.splits.test)

    def score(features: Callable, logits: Callable, number: int | None = None) -> dict[str, float]:
        """Score one teacher or all, a batch at a time, since the logits may be many."""

        def results(batch: Any) -> list[Any]:
            rows, labels = (batch["data_samples"][key] for key in ("index", "label"))
            own = [each[rows] for each in vectors] if number is None else vectors[number][rows]
            return timm_job(run.job, "a committee").as_results(features(own), logits(own), labels)

        return scorer.score(scorer.collect(results, "teachers"))

    shares = committee.shares.tolist()
    # A query that is a view of its photo would have that photo's own vector.
    has_views = getattr(dataset, "has_views", False)
    doubted = [has_views or _may_know_the_test(run, source) for source in run.config.teachers]
    members = [
        {"name": teacher.name, "weight": share}
        | ({} if knows else score(head.features, head.logits, number))
        | _costs(teacher, dataset.size)
        for number, ((teacher, head), share, knows) in enumerate(
            zip(pairs, shares, doubted, strict=True)
        )
    ]
    if not (used := [each for each in members if each["weight"]]) or any(doubted):
        return {"members": members, "committee": None}
    costs = {key: sum(each[key] for each in used) for key in ("parameters", "flops")}
    together = score(committee.joined, committee.logits)
    return {"members": members, "committee": together | costs | {"members": len(used)}}
